"""All the tensors of a call in one block of memory, so that one copy sets them and one comparison checks them.

An image holds inputs, outputs and state alike, with a guard between any two. So a comparison of images also finds a
write to an input or just outside an output.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dice import NAN_BYTE
from .trial import Arguments, Fixed

_GUARD_BYTES = 256  # also what tensors are aligned to


class _View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset_bytes: int

    def of(self, memory: Tensor) -> Tensor:
        typed = memory.view(self.dtype)
        offset = typed.storage_offset() + self.offset_bytes // self.dtype.itemsize
        return typed.as_strided(self.shape, self.strides, offset)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts an argument, or each part of one that is a tuple."""
    if isinstance(value, _View | Fixed) or not isinstance(value, tuple):
        return convert(value)
    parts = [_mapped(part, convert) for part in value]
    return tuple(parts) if type(value) is tuple else type(value)(*parts)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _View | Fixed) or not isinstance(value, tuple):
        yield name, value
        return
    for field, part in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
        yield from _leaves(f"{name}.{field}", part)


class Layout:
    """Where in an image each argument is."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._leaves = dict(leaf for name, value in arguments.items() for leaf in _leaves(name, value))

    def __str__(self) -> str:
        shown = {name: "fixed" if isinstance(leaf, Fixed) else leaf for name, leaf in self._leaves.items()}
        return ", ".join(f"{name}={leaf}" for name, leaf in shown.items() if leaf is not None)

    def matches(self, other: "Layout") -> bool:
        return all(isinstance(leaf, Fixed) or leaf == other._leaves.get(name) for name, leaf in self._leaves.items())

    def bind(self, image: Tensor) -> Arguments:
        """The arguments, as views of an image."""

        def bound(leaf: Any) -> Any:
            return leaf.of(image) if isinstance(leaf, _View) else leaf.tensor if isinstance(leaf, Fixed) else leaf

        return {name: _mapped(value, bound) for name, value in self._arguments.items()}

    def locate(self, is_wrong: Tensor, images: tuple[Tensor, Tensor] | None = None) -> str:
        """Says which arguments the wrong bytes are in. `images` are what was found and what was expected."""
        marks, findings = is_wrong.to(torch.uint8), []
        for name, view in self._leaves.items():
            if not isinstance(view, _View):
                continue
            integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[view.dtype.itemsize]
            places = view._replace(dtype=integers).of(marks).nonzero().cpu()
            if len(places) == 0:
                continue
            rows, first = places[:, 0].unique().tolist(), places[0].tolist()
            finding = f"{name} is wrong in {len(rows)} of {view.shape[0]} rows, {rows[:8]}, first at {first}"
            if images is not None:
                got, wanted = (view.of(image.cpu())[tuple(first)].item() for image in images)
                finding += f": got {got}, expected {wanted}"
            findings.append(finding)
        return "; ".join(findings) or f"byte {int(marks.nonzero()[0])} is written, which is outside every argument"


def pack(arguments: Arguments, device: torch.device) -> tuple[Layout, Tensor]:
    """Returns the layout and the uint8 image. Tensors keep their strides, and views of one tensor stay so."""
    pieces: dict[int, tuple[int, Tensor]] = {}  # by the storage's address: its offset in the image, and its bytes
    size = _GUARD_BYTES

    def placed(leaf: Any) -> Any:
        nonlocal size
        if not isinstance(leaf, Tensor):
            return leaf
        storage = leaf.untyped_storage()
        if storage.data_ptr() not in pieces:
            pieces[storage.data_ptr()] = size, torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            size += storage.nbytes() + -storage.nbytes() % _GUARD_BYTES + _GUARD_BYTES
        offset = pieces[storage.data_ptr()][0] + int(leaf.storage_offset()) * leaf.element_size()
        return _View(leaf.dtype, tuple(leaf.shape), leaf.stride(), offset)

    layout = Layout({name: _mapped(value, placed) for name, value in arguments.items()})
    image = torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=device)
    for offset, piece in pieces.values():
        image[offset : offset + len(piece)] = piece
    return layout, image
