"""Small random checkpoints that ship their own code, laid out as their publishers save them."""

import base64
import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import tiny
import torch
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto

ROWS, WIDTH, INNER, LAYERS = 512, 48, 40, 2
CORPUS = (
    "Say yes. Hello, people of the philosophy class! The Round is over, and the answer is 42. "
    "你好。今天的天气很好。问题的答案是什么。你好世界。今天是的。"
)
GLM = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "padded_vocab_size": ROWS,
    "hidden_size": WIDTH,
    "ffn_hidden_size": INNER,
    "num_layers": LAYERS,
    "num_attention_heads": 6,
    "kv_channels": 8,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "original_rope": True,
    "layernorm_epsilon": 1e-5,
    "seq_length": 2048,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SIZES = {
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
}
BAICHUAN = SIZES | {
    "model_type": "baichuan",
    "intermediate_size": INNER,
    "model_max_length": 2048,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
CONFIGS = {
    "chatglm2": GLM | {"_name_or_path": "THUDM/chatglm2-6b"},
    "chatglm3": GLM | {"_name_or_path": "THUDM/chatglm3-6b"},
    "glm4": GLM | {"rope_ratio": 500, "eos_token_id": [300, 307, 309], "pad_token_id": 300},
    "baichuan2-7b": BAICHUAN | {"max_position_embeddings": 2048},
    "baichuan2-13b": BAICHUAN,
    "deepseek-moe": SIZES
    | {
        "model_type": "deepseek",
        "num_key_value_heads": 6,
        "intermediate_size": INNER,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
    },
    "phi3-small": SIZES
    | {
        "model_type": "phi3small",
        "num_key_value_heads": 2,
        "ff_intermediate_size": INNER,
        "gegelu_limit": 1.5,  # so that it is reached
        "blocksparse_block_size": 4,  # and so is the end of the dense range, at 8 tokens
        "blocksparse_num_local_blocks": 2,
        "bos_token_id": 301,
        "eos_token_id": 301,
    },
}
FAMILIES = list(CONFIGS)
LONG_ROPE = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 3.5, 4.0, 4.5]}
LONG_ROPE |= {"type": "su", "original_max_position_embeddings": 32}
# Each with its family, its changes to the config, and the length of the sequence to compare on.
VARIANTS = {family: (family, {}, 60) for family in FAMILIES} | {
    "chatglm3-32k": ("chatglm3", {"rope_ratio": 50}, 60),
    "chatglm3-own-keys": ("chatglm3", {"multi_query_attention": False}, 60),
    "deepseek-moe-normed": ("deepseek-moe", {"norm_topk_prob": True}, 60),
    "phi3-small-published": (
        "phi3-small",
        {"blocksparse_block_size": 64, "blocksparse_num_local_blocks": 16, "gegelu_limit": 20},
        1700,
    ),
    "phi3-small-same-heads": ("phi3-small", {"blocksparse_homo_head_pattern": True}, 60),
    "phi3-small-wide-stride": ("phi3-small", {"blocksparse_vert_stride": 13}, 60),
    "phi3-small-stretched": ("phi3-small", {"rope_position_scale": 0.25}, 60),
    "phi3-small-128k-short": ("phi3-small", {"rope_scaling": LONG_ROPE}, 32),
    "phi3-small-128k-long": ("phi3-small", {"rope_scaling": LONG_ROPE}, 33),
}


def make_checkpoint(folder, family="chatglm2", pickled=False, shards=1, **changes):
    """`pickled` writes pytorch_model*.bin. A change to None removes that key of the config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"auto_map": {"AutoConfig": "code.Config"}, "torch_dtype": "float32"}
    config = {k: v for k, v in (config | CONFIGS[family] | changes).items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.py").write_text("raise SystemExit('The code of a checkpoint was run.')")
    save_weights(folder, random_tensors(weight_shapes(config)), pickled, shards)
    _save_tokenizer(folder, family)
    return str(folder)


def make_adapter(folder, base, merge_into=None, **changes):
    """LoRA on every linear layer, as peft saved it in 2023. `merge_into` is a copy of `base`."""
    weights, shapes = load_file(Path(base, "model.safetensors")), {}
    layers = [name[:-7] for name, w in weights.items() if ".layers." in name and w.ndim == 2]
    layers = [layer for layer in layers if not layer.endswith("gate")]
    for layer in layers:
        rows, columns = weights[f"{layer}.weight"].shape
        shapes[f"base_model.model.{layer}.lora_A.weight"] = 2, columns
        shapes[f"base_model.model.{layer}.lora_B.weight"] = rows, 2
    low = random_tensors(shapes, seed=1)
    if merge_into:
        for layer in layers:
            a, b = (low[f"base_model.model.{layer}.lora_{part}.weight"] for part in "AB")
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + 1.5 * b @ a
        save_weights(Path(merge_into), weights)
    folder.mkdir()
    torch.save(low, folder / "adapter_model.bin")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3}
    config["target_modules"] = sorted({layer.rpartition(".")[2] for layer in layers})
    config["base_model_name_or_path"] = base
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return str(folder)


def with_chatml(folder):
    """Swaps its tokenizer for an ordinary tokenizer.json, the one that `naive` expects."""
    for name in ("tokenizer.model", "cl100k_base.tiktoken"):
        Path(folder, name).unlink(missing_ok=True)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def random_tensors(shapes, seed=0):
    random = np.random.RandomState(seed)  # NumPy keeps this generator's numbers in every release
    return {
        name: torch.tensor(random.normal(float("norm.weight" in name), 0.15, shape)).float()
        for name, shape in shapes.items()
    }


def save_weights(folder, tensors, pickled=False, shards=1):
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    index = {}
    for n in range(shards):
        file = f"{stem}-{n + 1:05}-of-{shards:05}.{suffix}" if shards > 1 else f"{stem}.{suffix}"
        part = dict(list(tensors.items())[n::shards])
        (torch.save if pickled else save_file)(part, folder / file)
        index |= dict.fromkeys(part, file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": index}))


def weight_shapes(config):
    kind, rows = config["model_type"], config.get("padded_vocab_size") or config["vocab_size"]
    norms = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    ends = {"model.embed_tokens": [rows, WIDTH], "model.norm": [WIDTH], "lm_head": [rows, WIDTH]}
    prefix, square, biased = "model.layers", [WIDTH, WIDTH], ()
    if kind == "chatglm":
        prefix, biased = "transformer.encoder.layers", ("query_key_value",)
        ends = {
            "transformer.embedding.word_embeddings": [rows, WIDTH],
            "transformer.encoder.final_layernorm": [WIDTH],
            "transformer.output_layer": [rows, WIDTH],
        }
        fused = 80 if config["multi_query_attention"] else 3 * WIDTH
        layer = {"self_attention.query_key_value": [fused, WIDTH], "self_attention.dense": square}
        layer |= {"mlp.dense_h_to_4h": [2 * INNER, WIDTH], "mlp.dense_4h_to_h": [WIDTH, INNER]}
    elif kind == "baichuan":
        layer = {"self_attn.W_pack": [3 * WIDTH, WIDTH], "self_attn.o_proj": square} | _mlp("mlp")
    elif kind == "deepseek":
        layer = {f"self_attn.{part}_proj": square for part in "qkvo"} | _mlp("mlp")
    else:
        ends = {"model.embed_tokens": [rows, WIDTH], "model.final_layernorm": [WIDTH]}
        biased = ("layernorm", "query_key_value", "dense", "_proj")
        layer = {"self_attn.query_key_value": [80, WIDTH], "self_attn.dense": square}
        layer |= {"mlp.up_proj": [2 * INNER, WIDTH], "mlp.down_proj": [WIDTH, INNER]}
    layers = [layer] * LAYERS
    if kind == "deepseek":
        layers[1] = {name: shape for name, shape in layer.items() if "mlp" not in name}
        layers[1] |= {"mlp.gate": [4, WIDTH]} | _mlp("mlp.shared_experts", 32)
        for expert in range(4):
            layers[1] |= _mlp(f"mlp.experts.{expert}", 16)
    for n, layer in enumerate(layers):
        ends |= {f"{prefix}.{n}.{name}": shape for name, shape in (norms | layer).items()}
    shapes = {f"{name}.weight": shape for name, shape in ends.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in ends.items() if name.endswith(biased)}
    return shapes | ({"transformer.rotary_pos_emb.inv_freq": [2]} if kind == "chatglm" else {})


def _mlp(name, inner=INNER):
    into = {f"{name}.{part}_proj": [inner, WIDTH] for part in ("gate", "up")}
    return into | {f"{name}.down_proj": [WIDTH, inner]}


def _save_tokenizer(folder, family):
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["code.Own", None]}}
    if family in ("glm4", "phi3-small"):
        words = [[bytes([b]) for b in f" {word}".encode()] for word in CORPUS.split()]
        tokens = [bytes([b]) for b in range(256)] + _learn(words, 44)
        lines = [f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(tokens)]
        file = "tokenizer.model" if family == "glm4" else "cl100k_base.tiktoken"
        (folder / file).write_text("".join(lines))
    elif family == "deepseek-moe":
        core = tiny.make_tokenizer().backend_tokenizer
        core.post_processor = None
        core.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
    else:
        is_glm = family.startswith("chatglm")
        whole = [] if is_glm else ["<reserved_106>", "<reserved_107>", "\n", "...", ".", "。"]
        (folder / "tokenizer.model").write_bytes(_sentencepiece(whole, prefix=is_glm))
        settings |= {} if is_glm else {"add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _sentencepiece(whole, prefix):
    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.add_dummy_prefix = prefix
    model.normalizer_spec.remove_extra_whitespaces = False
    words = [[c for c in f"\u2581{word}" if c not in whole] for word in CORPUS.split()]
    letters = sorted({letter for word in words for letter in word})
    for kind, pieces in {
        "UNKNOWN": ["<unk>"],
        "CONTROL": ["<s>", "</s>"],
        "USER_DEFINED": whole,
        "BYTE": [f"<0x{byte:02X}>" for byte in range(256)],
        "NORMAL": _learn(words, 60) + letters,
    }.items():
        for n, piece in enumerate(pieces):
            model.pieces.add(piece=piece, type=kind, score=-n if kind == "NORMAL" else 0)
    return model.SerializeToString()


def _learn(words, count):
    """Byte-pair encoding, here so that no release of a library changes the tokens."""
    learned = []
    while len(learned) < count:
        left, right = Counter(p for word in words for p in pairwise(word)).most_common(1)[0][0]
        for word in words:
            for at in range(len(word) - 1):
                if word[at : at + 2] == [left, right]:
                    word[at : at + 2] = [left + right]
        learned = list(dict.fromkeys([*learned, left + right]))
    return learned
