"""`InferenceSession`."""

from __future__ import annotations

import copy
import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conrod.api.hub import SCHEME
from conrod.api.signature import TensorSpec, listed
from conrod.compat.declarations import Declaration, tensor_type
from conrod.compat.lenient import LenientModel, Unreadable
from conrod.compat.onnxruntime import providers as known_providers
from conrod.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from conrod.compat.onnxruntime.options import RunOptions, SessionOptions
from conrod.compat.onnxruntime.providers import CPU, ProviderOptions, Providers
from conrod.compat.onnxruntime.values import IOBinding, OrtValue, unwrapped
from conrod.errors import ConrodError, DeviceError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_MOST_BACKGROUND_RUNS = 4

_log = logging.getLogger("conrod")
_seed: int | None = None


def set_seed(seed: int, /) -> None:
    """For the random operators of the sessions that are made after this."""
    global _seed
    _seed = seed % 2**64


@dataclass(frozen=True)
class NodeArg:
    """A free size is its name, or None. The shape is empty if the rank is open."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(kw_only=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class InferenceSession:
    """A compiled model. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, but this is a {type(path_or_bytes).__name__}")
        self._model = path_or_bytes
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # Optimum reads it.
        self._options = sess_options or SessionOptions()
        self._open(providers, provider_options)
        self._output_names = [each.name for each in self._lenient.declared.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all of them. The whole model runs either way."""
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`, where the error is empty if there is none."""

        def run_and_call_back(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self._run(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, failure)
            except Exception:
                _log.exception("the callback of run_async failed")

        self._background.submit(run_and_call_back, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not (names := list(iobinding._buffers)):
            raise errors.InvalidArgument("no output is bound")
        inputs, into = iobinding._arguments(self._device)
        iobinding._receive(self._run(names, inputs, run_options, into or None), into)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_as_declared, self._lenient.inputs))

    def get_outputs(self) -> list[NodeArg]:
        inferred = {spec.name: spec for spec in self._lenient.model.outputs}
        size_names = {size for each in self._lenient.inputs for size in each.shape or ()}
        return [_as_inferred(each, inferred[each.name], size_names) for each in self._lenient.declared.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_as_declared, self._lenient.declared.overridable))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._lenient.declared.about))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._providers)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._open(providers, provider_options)

    def enable_fallback(self) -> None:
        """No effect: a session changes its provider only as it is made."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No profile is written, so the name of its file is empty. `conrod profile` makes one."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def _open(self, providers: Providers, provider_options: ProviderOptions) -> None:
        """Compiles for the first provider that can take the model."""
        for provider, settings in known_providers.in_order(providers, provider_options).items():
            try:
                self._lenient = self._compile(provider, settings)
            except ConrodError as error:
                if provider == CPU or not isinstance(error, DeviceError | UnsupportedError):
                    raise self._failure_to_open(error) from error
                warnings.warn(f"{provider} is not used: {error}", stacklevel=3)
            else:
                self._providers, self._device = {provider: settings, CPU: {}}, self._lenient.model.info.device
                return

    def _compile(self, provider: str, settings: Mapping[str, str]) -> LenientModel:
        if not (device := known_providers.device_of(provider, settings)):
            raise DeviceError(f"the providers are {listed(known_providers.get_all_providers())}")
        options = self._options
        return LenientModel(
            self._model,
            device=device,
            threads=options.intra_op_num_threads or None,
            seed=_seed,
            sizes=options._sizes,
            denoted_sizes=options._denoted_sizes,
            weights=options._weights,
        )

    def _failure_to_open(self, error: ConrodError) -> errors.Fail:
        path = self._model_path
        if isinstance(error, ModelError) and path is not None and not (path.startswith(SCHEME) or os.path.exists(path)):
            return errors.NoSuchFile(str(error))
        return errors.InvalidProtobuf(str(error)) if isinstance(error, Unreadable) else errors.translated(error)

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        into: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names or None, but it is {names!r}")
        for name in names or ():
            if name not in self._output_names:
                raise errors.InvalidArgument(
                    f"there is no output {name!r}: the model's outputs are {listed(self._output_names)}"
                )
        try:
            feeds = self._lenient.converted(feeds, unwrapped)
            outputs = self._lenient.model.run(feeds, into=into, cancel=None if options is None else options._cancel)
        except ConrodError as error:
            raise errors.translated(error) from error
        return [outputs[name] for name in names or self._output_names]

    @functools.cached_property
    def _background(self) -> ThreadPoolExecutor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_MOST_BACKGROUND_RUNS, "conrod")


def _as_declared(declared: Declaration) -> NodeArg:
    return NodeArg(declared.name, declared.type, list(declared.shape or ()))


def _as_inferred(declared: Declaration, spec: TensorSpec, size_names: set[int | str | None]) -> NodeArg:
    """The file's own word for each size, unless the size is known or the file has none."""
    if spec.shape is None or not declared.type.startswith("tensor("):
        return _as_declared(declared)
    stated = declared.shape if declared.shape and len(declared.shape) == len(spec.shape) else [None] * len(spec.shape)
    shape = [
        size if isinstance(size, int) or (own is None and size in size_names) else own
        for size, own in zip(spec.shape, stated, strict=True)
    ]
    return NodeArg(declared.name, tensor_type(spec.dtype), shape)
