"""The methods of onnxruntime's session, with its names for them and for their arguments."""

import logging
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NoReturn

from mlfc.errors import InputError, OptionError, UnsupportedError
from mlfc.frontend.common.signature import ModelMetadata, NodeArg
from mlfc.session.builds import Builds
from mlfc.session.feeds import checked_feeds
from mlfc.session.source import HeldModel
from mlfc.target import thread_count

log = logging.getLogger("mlfc")

_CPU = "CPUExecutionProvider"
_ALWAYS_LISTED = {_CPU, "AzureExecutionProvider"}
"""Programs pass on what `get_available_providers` gives, which has these without any device."""


class InferenceSession:
    """Runs an ONNX model as onnxruntime's session does, and compiles it when a run needs that.

    `bounds` is that of `mlfc.build`. docs/onnxruntime.md lists what differs.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        bounds: Mapping[str, Sequence[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        if getattr(sess_options, "optimized_model_filepath", None):
            raise UnsupportedError(
                "mlfc writes no optimised ONNX file; leave optimized_model_filepath unset, since "
                "the compile cache keeps what was compiled"
            )
        _check_providers(providers)
        threads = thread_count(getattr(sess_options, "intra_op_num_threads", None) or None)
        model = HeldModel(path_or_bytes)
        # Libraries read these two of onnxruntime's own attributes.
        self._sess_options, self._model_path = sess_options, model.path and str(model.path)
        self._builds = Builds(model, threads, bounds)
        self._signature = self._builds.signature
        self._output_names = [x.name for x in self._signature.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs that are named, or else all. Several threads may call it at once."""
        if getattr(run_options, "terminate", False):
            raise InputError("run_options.terminate is set; clear it to run the model")
        names = output_names or self._output_names
        if isinstance(names, str) or not all(x in self._output_names for x in names):
            raise InputError(
                f"output_names is {names!r}; give None, or a list of some of {self._output_names}"
            )
        results = self._builds.run(checked_feeds(input_feed, self._signature.parameters))
        return [results[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._signature.overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._signature.metadata)

    def get_session_options(self) -> Any:
        """Those that were given, or None."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        _check_providers(providers)

    def disable_fallback(self) -> None:
        """There is only one provider, so this changes nothing."""

    def enable_fallback(self) -> None:
        """There is only one provider, so this changes nothing."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty, as none is written."""
        return ""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            "mlfc's session has no I/O bindings, OrtValue results or asynchronous runs; call run, "
            "or mlfc.load for a model that fills your arrays"
        )

    io_binding = run_with_iobinding = run_with_ort_values = run_async = _refuse


def _copies(ports: Sequence[NodeArg]) -> list[NodeArg]:
    """Programs write their own sizes into the shapes that they are given."""
    return [NodeArg(x.name, x.type, [*x.shape]) for x in ports]


def _check_providers(providers: Sequence[Any] | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        match provider:
            case str(name) | (str(name), _):
                if name not in _ALWAYS_LISTED:
                    log.warning("mlfc's session has no %s, and runs on the CPU", name)
            case _:
                raise OptionError(f"a provider is {provider!r}; give a name, or it and its options")
