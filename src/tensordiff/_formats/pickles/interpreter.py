"""What the inert Calls of a pickle mean: containers, arrays, modules and other objects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensordiff._base.errors import FormatError, LimitError, cause_of
from tensordiff._conventions import harmless
from tensordiff._conventions.modules import SCRIPTED_CLASS
from tensordiff._model.dump import Annotated, Fault, Symbol
from tensordiff._model.nest import Simplifier, is_plain
from tensordiff._outcome.notices import Notice

from .machine import Call, Global, checked_pairs, fields_of

_DICTS = ("builtins.dict", "collections.OrderedDict", "collections.Counter")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
# What a device mesh or a sharding caches about the process that it lives in.
_OF_THE_PROCESS = ("_hash", "_thread_id", "_dim_group_names", "_dim_group_infos", "_pg_registry")


class Interpreter(Simplifier):
    """Simplifies an unpickled nest.

    `builders` say what the calls of a library mean, and `resolve` looks up persistent ids.
    """

    def __init__(
        self, builders: Mapping[str, Builder], resolve: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__()
        self._builders, self.resolve = builders, resolve
        self.notices: list[Notice] = []
        self._configs: dict[int, Any] = {}  # by id; each is kept so that its id is not reused
        self.other_files: dict[str, int] = {}  # those that the pickle names, with their sizes

    def octets(self, value: Any) -> bytes:
        """Bytes in any of their pickled forms; Python 2 wrote them as text."""
        data = self.simplify(value)
        if not isinstance(data, str | bytes):
            raise FormatError("its pickle has something else where bytes belong")
        return data.encode("latin-1") if isinstance(data, str) else data

    def foreign(self, value: Any) -> Any:
        if isinstance(value, Global):
            return Symbol(value.name)
        try:
            if value.name in self._builders:
                return self._builders[value.name](self, value)
            return self._object(value) if value.state is not None else self._stateless(value)
        except (LimitError, OSError):
            raise
        except FormatError as error:
            return Fault(str(error))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            return Fault(f"a {value.name} in it is not valid ({cause_of(error)})")

    def _stateless(self, call: Call) -> Any:
        match call.name, call.args:
            case "_codecs.encode", (str(text), "latin1" | "latin-1"):
                return text.encode("latin-1")
            case "builtins.bytes" | "builtins.bytearray", () | (str() | bytes() | Call(), *_):
                return self.octets(call.args[0]) if call.args else b""
            case "builtins.set" | "builtins.frozenset", (list(members),):
                return self.unordered(members + call.appended)
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "torch.Size", (tuple(extents),):
                return self.sequence(extents)
            case name, (list() | tuple() as contents, *_) if name.startswith("torch.jit._pickle."):
                return self.sequence(contents)
            case "torch.jit._pickle.restore_type_tag", (contents, _):
                return self.simplify(contents)
            case "torch.fx.graph_module.reduce_graph_module" | _GraphModule.IN_PACKAGE, (
                dict(body),
                *_,
            ):
                return self._module(_GraphModule.CLASS, body)
        return self._object(call)

    def _object(self, call: Call) -> Any:
        name, args, fields = call.name, call.args, fields_of(call.state)
        if name == "copyreg._reconstructor" and len(args) == 3 and isinstance(args[0], Global):
            name, args = args[0].name, () if args[2] is None else args[2:]
        if name in _DICTS or name == "collections.defaultdict":
            # `_metadata` holds the versions of a state dict's modules, which are not data.
            return self._dict(call, {k: v for k, v in fields.items() if k != "_metadata"})
        if name.startswith("omegaconf.") and ("_content" in fields or "_val" in fields):
            return self.simplify(fields.get("_content", fields.get("_val")))
        if name == "torch.utils.hooks.RemovableHandle":
            return Symbol(name)  # it holds only the number of a hook
        if name.startswith("torch.distributed."):
            fields = {key: field for key, field in fields.items() if key not in _OF_THE_PROCESS}
        if _is_module(call):
            return self._module(name, fields)
        plain_args = self.sequence(args)
        if not (fields or call.items or call.appended) and is_plain(plain_args):
            return Symbol(f"{name}({', '.join(map(repr, plain_args))})")
        data = self.mapping(call.items)
        extras = {"__args__": args, "__items__": call.appended}
        for field, child in self.mapping(fields | {k: v for k, v in extras.items() if v}).items():
            data[Symbol(f"{field}#") if field in data else field] = child
        return Annotated(data, {"__class__": Symbol(name)}, name.rpartition(".")[2])

    def _dict(self, call: Call, attributes: dict[Any, Any]) -> Any:
        given = call.args[0] if call.args and call.name in _DICTS else {}
        items = given if isinstance(given, dict) else dict(checked_pairs(given))
        data = self.mapping(items | call.items)
        return Annotated(data, self.mapping(attributes), "dict") if attributes else data

    def _module(self, kind: str, fields: dict[Any, Any]) -> Annotated:
        """A module under the keys of its `state_dict()`; all else describes it."""
        data, attributes = dict[Any, Any](), dict[Any, Any](__class__=Symbol(kind))
        transient = self.simplify(fields.get("_non_persistent_buffers_set", []))
        own = {name: value for name, value in fields.items() if name not in _MODULE_PARTS}
        if self._is_a_shared_config(own.get("config")):
            number = list(self._configs).index(id(own["config"]))
            which = f", no. {number + 1}" if number else ""
            own["config"] = Symbol(f"<that of an earlier module{which}>")
        settings = _with_hooks_renumbered(self.mapping(own))
        members = [(name, child, False) for name, child in settings.items()]
        parts = {part: self.simplify(fields.get(part, {})) for part in _MODULE_PARTS[:3]}
        for held in parts.values():
            members += [
                (name, child, name not in transient)
                for name, child in held.items()
                if name != harmless.INPUT_GUARDS
            ]
        children = list(parts["_modules"])
        if kind.endswith("Sequential") and children != list(map(str, range(len(children)))):
            attributes["__order__"] = self.sequence(children)  # it runs them in that order
        scripted = kind.startswith(SCRIPTED_CLASS)
        for name, child, is_state in members:
            if (is_state or scripted) and isinstance(child, _Module):
                data.update({f"{name}.{key}": leaf for key, leaf in child.data.items()})
                attributes.update({f"{name}.{key}": leaf for key, leaf in child.attributes.items()})
            elif (is_state or scripted) and not is_plain(child):
                data[name] = child
            elif child not in ({}, [], None):  # torch's empty hook tables vary by version
                attributes[name] = child
        return _Module(data, attributes, kind.rpartition(".")[2])

    def _is_a_shared_config(self, config: Any) -> bool:
        """Each layer of a transformers model points to one config, which is compared once."""
        if config is None or is_plain(config):
            return False
        is_known = id(config) in self._configs
        self._configs[id(config)] = config
        return is_known


Builder = Callable[[Interpreter, Call], Any]


class _Module(Annotated):
    pass


class _GraphModule:
    CLASS = "torch.fx.graph_module.GraphModule"
    IN_PACKAGE = "torch.fx.graph_module.reduce_package_graph_module"


def _with_hooks_renumbered(settings: dict[Any, Any]) -> dict[Any, Any]:
    """A hook's number comes from a counter of the process. Only their order means something."""
    tables = {
        name: {number: hook for number, hook in table.items() if hook is not None}
        for name, table in settings.items()
        if "_hooks" in str(name) and type(table) is dict and all(type(n) is int for n in table)
    }
    numbers = sorted({number for table in tables.values() for number in table})
    places = {number: place for place, number in enumerate(numbers)}
    return settings | {
        name: {places[number]: hook for number, hook in table.items()}
        for name, table in tables.items()
    }


def _is_module(call: Call) -> bool:
    fields = fields_of(call.state)
    scripted = call.name.startswith(SCRIPTED_CLASS) and "training" in fields
    return scripted or all(part in fields for part in _MODULE_PARTS[:3])
