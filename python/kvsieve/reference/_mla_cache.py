"""Attention's packed FP8 caches."""

import math

import torch
from torch import Tensor

from kvsieve.reference._scales import LARGEST_E4M3, from_ue8m0, scale_onto, to_ue8m0

_TOKEN_BYTES = {"v32": 656, "v4": 584}
_V4_VALUE_BYTES = 576
_V4_FP8_VALUES = 448


def new_mla_cache(
    num_pages: int, page_size: int = 64, *, format: str = "v32", device: torch.device | str | int | None = None
) -> Tensor:
    """Returns a zeroed uint8 cache [num_pages, page_size, 1, 656 or 584]. V4's pages are padded."""
    if format not in _TOKEN_BYTES:
        raise ValueError(f"new_mla_cache: format is {format!r}, expected 'v32' or 'v4'")
    page_bytes = page_size * _TOKEN_BYTES[format]
    padding = -page_bytes % _V4_VALUE_BYTES if format == "v4" else 0
    pages = torch.zeros(num_pages, page_bytes + padding, dtype=torch.uint8, device=device)
    return pages[:, :page_bytes].view(num_pages, page_size, 1, _TOKEN_BYTES[format])


def store_mla_tokens(
    cache: Tensor, ckv: Tensor, kpe: Tensor | None, slots: Tensor, *, power_of_two_scales: bool = False
) -> None:
    """Quantises ckv [N, 512], and for V3.2 kpe [N, 64], into slots [N] of the cache, and skips slots outside it.

    The formats define this arithmetic in float32, so the bytes are the same on every device.
    """
    num_pages, page_size = cache.shape[:2]
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < num_pages * page_size)
    latent = ckv.flatten(1)[inside].float()
    if kpe is None:
        codes, scales = _to_e4m3(latent[:, :_V4_FP8_VALUES], 64, power_of_two_scales=True)
        values = torch.cat([codes, _bfloat16_bytes(latent[:, _V4_FP8_VALUES:])], dim=1)
        rest = torch.nn.functional.pad(to_ue8m0(scales), (0, 1))
    else:
        values, scales = _to_e4m3(latent, 128, power_of_two_scales)
        rest = torch.cat([scales.view(torch.uint8), _bfloat16_bytes(kpe.flatten(1)[inside])], dim=1)
    for part, content in zip(_parts(cache), (values, rest), strict=True):
        part[slots[inside] // page_size, slots[inside] % page_size] = content


def gather_mla_tokens(cache: Tensor, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the tokens in slots [N] as float64 [N, 576], or for V4 [N, 512]. Slots outside the cache give zeros."""
    num_pages, page_size = cache.shape[:2]
    slots = slots.flatten().long()
    inside = (slots >= 0) & (slots < num_pages * page_size)
    held = read_packed(cache, slots[inside] // page_size, slots[inside] % page_size)
    tokens = held.new_zeros(len(slots), held.shape[1]).index_put_((inside,), held)
    return tokens if out is None else out.copy_(tokens)


def read_packed(cache: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
    """Returns the tokens at these places as float64 [..., 576], or for V4 [..., 512]."""
    values, rest = (part[pages, offsets] for part in _parts(cache))
    if cache.shape[-1] == _TOKEN_BYTES["v4"]:
        codes, scales, halves = values[..., :_V4_FP8_VALUES], from_ue8m0(rest[..., :7]), values[..., _V4_FP8_VALUES:]
    else:
        codes, scales, halves = values, rest[..., :16].view(torch.float32).double(), rest[..., 16:]
    groups = codes.view(torch.float8_e4m3fn).double().unflatten(-1, (scales.shape[-1], -1))
    return torch.cat([(groups * scales[..., None]).flatten(-2), halves.view(torch.bfloat16).double()], dim=-1)


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views [pages, page_size, n] of each token's values, and of its bytes from the scales on."""
    tokens = cache.view(torch.uint8).flatten(2)
    _, page_size, token_bytes = tokens.shape
    if token_bytes == _TOKEN_BYTES["v32"]:
        return tokens[:, :, :512], tokens[:, :, 512:]
    values, scales = tokens.flatten(1).tensor_split([page_size * _V4_VALUE_BYTES], dim=1)
    return values.unflatten(1, (page_size, _V4_VALUE_BYTES)), scales.unflatten(1, (page_size, 8))


def _to_e4m3(values: Tensor, group_size: int, power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    """Returns the codes' bytes [N, n] and the scales [N, groups]. Each has only one NaN, the positive quiet one."""
    groups = values.unflatten(1, (values.shape[1] // group_size, group_size))
    scales = scale_onto(LARGEST_E4M3, groups, power_of_two_scales)
    scaled = (groups / scales).flatten(1)
    codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)
    return codes, scales.masked_fill(scales.isnan(), math.nan).flatten(1).contiguous()


def _bfloat16_bytes(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16).masked_fill(values.isnan(), 0x7FC0).contiguous().view(torch.uint8)
