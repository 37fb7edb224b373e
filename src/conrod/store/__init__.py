"""Atomic, checksummed, bounded files in the cache folder."""

from conrod.store.cache import Cache, KindUsage, Usage, cache_folder
from conrod.store.digest import digest_file

__all__ = ["Cache", "KindUsage", "Usage", "cache_folder", "digest_file"]
