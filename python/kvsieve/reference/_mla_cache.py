"""Attention's packed caches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve.reference._e2m1 import LARGEST_E2M1, from_e2m1, to_e2m1
from kvsieve.reference._scales import LARGEST_E4M3, from_ue8m0, scale_onto, to_ue8m0


class _Layout(NamedTuple):
    """A token's bytes: its values, and the rest from its scales on. In a padded page, all values come first."""

    values: int
    rest: int
    page_multiple: int = 1


_LAYOUTS = {
    "v32": _Layout(512, 144),
    "v4": _Layout(576, 8, 576),
    "v41": _Layout(512, 16, 512),
    "v41_fp4": _Layout(256, 32, 256),
    "v41_new": _Layout(512, 16),
    "v41_fp4_new": _Layout(256, 32),
}
_V4_FP8_VALUES = 448


def new_mla_cache(
    num_pages: int, page_size: int = 64, *, format: str = "v32", device: torch.device | str | int | None = None
) -> Tensor:
    """Returns a zeroed uint8 cache [num_pages, page_size, 1, a token's bytes]."""
    if format not in _LAYOUTS:
        raise ValueError(f"new_mla_cache: format is {format!r}, expected {' or '.join(map(repr, _LAYOUTS))}")
    values, rest, page_multiple = _LAYOUTS[format]
    page_bytes = page_size * (values + rest)
    pages = torch.zeros(num_pages, page_bytes + -page_bytes % page_multiple, dtype=torch.uint8, device=device)
    return pages[:, :page_bytes].view(num_pages, page_size, 1, values + rest)


def store_mla_tokens(
    cache: Tensor,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    format: str | None = None,
) -> None:
    """Quantises ckv [N, 512], and for V3.2 kpe [N, 64], into slots [N] of the cache, and skips slots outside it.

    The formats define this arithmetic in float32, so the bytes are the same on every device.
    """
    format = _format_of(cache, format)
    num_pages, page_size = cache.shape[:2]
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < num_pages * page_size)
    latent = ckv.flatten(1)[inside].float()
    if kpe is not None:
        values, scales = _to_e4m3(latent, 128, power_of_two_scales)
        rest = torch.cat([scales.view(torch.uint8), _bfloat16_bytes(kpe.flatten(1)[inside])], dim=1)
    elif format == "v4":
        codes, scales = _to_e4m3(latent[:, :_V4_FP8_VALUES], 64, power_of_two_scales=True)
        values = torch.cat([codes, _bfloat16_bytes(latent[:, _V4_FP8_VALUES:])], dim=1)
        rest = torch.nn.functional.pad(to_ue8m0(scales), (0, 1))
    elif "fp4" in format:
        values, rest = _to_fp4(latent)
    else:
        values, scales = _to_e4m3(latent, 32, power_of_two_scales=True, least_scale=2.0**-13 * (format == "v41"))
        rest = to_ue8m0(scales)
    for part, content in zip(token_parts(cache, format), (values, rest), strict=True):
        part[slots[inside] // page_size, slots[inside] % page_size] = content


def gather_mla_tokens(cache: Tensor, slots: Tensor, *, format: str | None = None, out: Tensor | None = None) -> Tensor:
    """Returns the tokens in slots [N] as float64 [N, 512], or for V3.2 [N, 576]. Slots outside the cache give zeros."""
    num_pages, page_size = cache.shape[:2]
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < num_pages * page_size)
    held = read_packed(cache, slots[inside] // page_size, slots[inside] % page_size, format)
    tokens = held.new_zeros(len(slots), held.shape[1]).index_put_((inside,), held)
    return tokens if out is None else out.copy_(tokens)


def read_packed(cache: Tensor, pages: Tensor, offsets: Tensor, format: str | None = None) -> Tensor:
    """Returns the tokens at these places as float64 [..., 512], or for V3.2 [..., 576]."""
    format = _format_of(cache, format)
    values, rest = (part[pages, offsets] for part in token_parts(cache, format))
    halves = values[..., :0]
    if format == "v32":
        codes, scales, halves = _from_e4m3(values), rest[..., :16].view(torch.float32).double(), rest[..., 16:]
    elif format == "v4":
        codes, halves = _from_e4m3(values[..., :_V4_FP8_VALUES]), values[..., _V4_FP8_VALUES:]
        scales = from_ue8m0(rest[..., :7])
    elif "fp4" in format:
        codes, scales = from_e2m1(values), _from_e4m3(rest)
    else:
        codes, scales = _from_e4m3(values), from_ue8m0(rest)
    scaled = (codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)
    return torch.cat([scaled, halves.view(torch.bfloat16).double()], dim=-1)


def token_parts(cache: Tensor, format: str | None = None) -> tuple[Tensor, Tensor]:
    """Views [pages, page_size, n] of each token's values, and of its bytes from the scales on."""
    layout = _LAYOUTS[_format_of(cache, format)]
    tokens, page_size = cache.view(torch.uint8).flatten(2), cache.shape[1]
    if layout.page_multiple == 1:
        return tokens[:, :, : layout.values], tokens[:, :, layout.values :]
    values, rest = tokens.flatten(1).tensor_split([page_size * layout.values], dim=1)
    return values.unflatten(1, (page_size, layout.values)), rest.unflatten(1, (page_size, layout.rest))


def _format_of(cache: Tensor, format: str | None) -> str:
    fitting = [name for name, layout in _LAYOUTS.items() if layout.values + layout.rest == cache.shape[-1]]
    if format is None and len(fitting) == 1:
        return fitting[0]
    if format not in fitting:
        raise ValueError(f"format is {format!r}, expected one of {fitting} for {cache.shape[-1]} bytes a token")
    return format


def _to_fp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the codes and of the scales."""
    groups = values.unflatten(1, (32, 16))
    amax = groups.abs().amax(dim=-1, keepdim=True)
    scales = (amax / torch.full_like(amax, LARGEST_E2M1)).clamp(2.0**-9, LARGEST_E4M3).to(torch.float8_e4m3fn)
    scale_bytes = scales.view(torch.uint8).masked_fill(~amax.isfinite(), 0x7F)
    return to_e2m1(groups, _from_e4m3(scale_bytes).float()), scale_bytes.flatten(1)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).double()


def _to_e4m3(
    values: Tensor, group_size: int, power_of_two_scales: bool, least_scale: float = 0
) -> tuple[Tensor, Tensor]:
    """Returns the codes' bytes [N, n] and the scales [N, groups]. Each has only one NaN, the positive quiet one."""
    groups = values.unflatten(1, (values.shape[1] // group_size, group_size))
    scales = scale_onto(LARGEST_E4M3, groups, power_of_two_scales).clamp(min=least_scale)
    scaled = (groups / scales).flatten(1)
    codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)
    return codes, scales.masked_fill(scales.isnan(), math.nan).flatten(1).contiguous()


def _bfloat16_bytes(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16).masked_fill(values.isnan(), 0x7FC0).contiguous().view(torch.uint8)
