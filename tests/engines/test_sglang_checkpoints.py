"""SGLang builds the models that `kvsieve bench sglang` writes, and finds all of their weights."""

import json
import re
from unittest import mock

import pytest
import torch
import workers
from steps import lines

from kvsieve.bench.sglang import configs, models
from kvsieve.bench.sglang.setups import Setup

ROPES = "sglang.srt.layers.rotary_embedding.rope_variant"

sglang = workers.after_loading("sglang_steps")


@pytest.mark.parametrize("name", ["glmflash-h8-bf16", "longcat-h8-fp8", "qwen-h6-bf16", "minimax-h16-fp8"])
def test_every_parameter_is_loaded(sglang, sglang_log, tmp_path, name):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig

    config = configs.config_of(Setup.named(name)) | {"hidden_size": 256, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(configs.as_written(config)))
    group = mock.Mock(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    groups = dict.fromkeys(("pp_group", "tp_group", "attn_tp_group"), group)
    with sglang.server(), sglang.get_parallel().override(**groups, moe_ep_rank=0, moe_tp_rank=0):
        described = ModelConfig(str(tmp_path))
        with sglang.building_layers(), mock.patch(f"{ROPES}.get_device", lambda: "cpu"):
            quantisation = sglang.loader._get_quantization_config(described, LoadConfig())
            model = sglang.loader._initialize_model(described, LoadConfig(), quantisation)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        model.load_weights(models.weights_of(config, torch.device("cpu")).items())
    missing = [name for name, parameter in model.named_parameters() if parameter.float().isnan().any()]
    assert [name for name in missing if not re.search(r"^visual\.|\.[kv]_scale$", name)] == []
    assert "The sparse-attention indexer picks its keys with kvsieve." in lines(sglang_log)
