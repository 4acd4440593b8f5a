"""Multimodal models: the gradient with the stock processor, and images as users have them."""

import base64
import functools
import io
import json
import threading
import warnings
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import naive
import numpy as np
import pandas as pd
import pytest
import seeing
import tiny
import torch
from as_gpu import as_gpu
from many import LAYOUTS, on_processes
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from seeing import CHATS, PAIRS, PROMPTS, asking, picture
from steps import SGD, FirstStep, assert_took_gradient
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

import trueup
from trueup import UserError
from trueup.model.vision import Vision
from trueup.rollout.sampling.paged import PagedSampler
from trueup.rollout.sampling.stock import BatchSampler
from trueup.training.job import Job

QUICK = ("idefics3", "qwen3_vl", "gemma3")
FAMILIES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in seeing.FAMILIES
]
ASKED = [{"prompt": prompt, "answer": "1"} for prompt in PROMPTS]


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return functools.cache(lambda name: seeing.make_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def job(configure, seer):
    def make(method="sft", name="idefics3", rows=CHATS, **changes):
        return configure(method, **{"model": seer(name), "data__train": rows} | changes)

    return make


def stock_of(folder, trains_tower=False):
    model = seeing.load(folder)
    for name, weight in model.named_parameters():
        is_text = any(part in name for part in ("language_model", "text_model", "lm_head"))
        weight.requires_grad &= trains_tower or is_text
    return model, seeing.processor_of(folder)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("trains_tower", [None, True])
def test_sft_in_one_pack(job, seer, name, trains_tower):
    step = FirstStep(job(name=name, vision__train=trains_tower))
    stock, processor = stock_of(seer(name), bool(trains_tower))
    step.assert_gradient(stock, seeing.sft_loss(stock, processor, CHATS))
    assert step.trainer.policy.packed


@pytest.mark.slow
@pytest.mark.parametrize("name", seeing.FAMILIES)
def test_so_it_is_on_a_gpus_kernels_with_recomputed_layers(job, seer, name):
    with as_gpu():
        step = FirstStep(job(name=name, train__activation_checkpointing=True))
        stock, processor = stock_of(seer(name))
        step.assert_gradient(stock, seeing.sft_loss(stock, processor, CHATS))
    assert step.trainer.policy.kernel == "varlen"


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_so_it_is_one_sequence_at_a_time(job, seer, name):
    (step := FirstStep(job(name=name))).trainer.policy.step_down()
    stock, processor = stock_of(seer(name))
    step.assert_gradient(stock, seeing.sft_loss(stock, processor, CHATS))


def test_dpo_encodes_each_image_once_for_both_replies_and_the_reference(job, seer, monkeypatch):
    encode, encoded = Vision._encode, []
    monkeypatch.setattr(Vision, "_encode", lambda *a: encoded.append(1) or encode(*a))
    step = FirstStep(job("dpo", "qwen3_vl", PAIRS, train__tokens_per_pack=1))
    (stock, processor), (start, _) = stock_of(seer("qwen3_vl")), stock_of(seer("qwen3_vl"))
    step.move(stock)

    def gain(pair, side):
        now, old = (
            seeing.logprobs(m, processor, pair["prompt"], pair[side]) for m in (stock, start)
        )
        return (now - old.detach()).sum()

    terms = [-logsigmoid(0.1 * (gain(pair, "chosen") - gain(pair, "rejected"))) for pair in PAIRS]
    step.assert_gradient(stock, torch.stack(terms).mean())
    assert len(encoded) == 3


@pytest.mark.slow
def test_dropout_is_the_same_in_any_pack(job):
    def gradient(dropout, pack):
        lora = {"dropout": dropout}
        config = job(
            "dpo",
            "qwen3_5",
            PAIRS,
            lora=lora,
            vision__train=True,
            train__tokens_per_pack=pack,
            **SGD,
        )
        return torch.cat(
            [
                w.flatten()
                for k, w in load_file(
                    trueup.train(config).model / "adapter_model.safetensors"
                ).items()
                if "lora_B" in k
            ]
        )

    whole = gradient(0.3, 9999)
    assert (
        naive.relative_error(gradient(0.3, 1), whole)
        < 1e-4
        < 0.1
        < naive.relative_error(gradient(0, 9999), whole)
    )


def test_rows_with_one_question_differ_by_their_images(job):
    rows = [
        {"question": "What is in it?", "answer": "A", "image": picture(n % 3)} for n in range(6)
    ]
    assert len(Job(job(rows=rows, data__holdout=2), training=True).held_out[""]) == 2
    as_text = job(
        name="qwen3_vl",
        rows=[{"question": "<image>", "answer": "A"}],
        data__columns={"images": None},
    )
    assert read(as_text)[0][1] == []


def test_kto(job, seer):
    rows = [
        {"prompt": p["prompt"], "completion": p["chosen"], "label": n % 2}
        for n, p in enumerate(PAIRS)
    ]
    step, (stock, processor) = FirstStep(job("kto", rows=rows)), stock_of(seer("idefics3"))
    ratios = [seeing.logprobs(stock, processor, r["prompt"], r["completion"]).sum() for r in rows]
    margins = [
        (2 * r["label"] - 1) * 0.1 * (x - x.detach()) for r, x in zip(rows, ratios, strict=True)
    ]
    step.assert_gradient(stock, (1 - torch.stack(margins).sigmoid()).mean())


@pytest.mark.parametrize(
    ("name", "lora"), [pytest.param("gemma3", None, marks=pytest.mark.slow), ("qwen3_vl", True)]
)
def test_a_reward_model_scores_by_the_image_and_rewards_a_policy(job, seer, name, lora):
    result = trueup.train(job("reward", name, PAIRS, lora=lora, **SGD))
    steps = FirstStep(
        job(
            "grpo",
            name,
            ASKED[:2],
            rewards=[{"model": result.output}],
            rollout={"temperature": 1e-4},
            data__shuffle=False,
        )
    )
    model, processor = seeing.load(seer(name)), seeing.processor_of(seer(name))
    if lora:  # a new head is zero, so a first step moves nothing else
        head = load_file(result.model / "adapter_model.safetensors")[
            "base_model.model.score.weight"
        ]
    else:
        head = load_file(result.model / "model.safetensors")["score.weight"]
    for prompt, group in zip(PROMPTS, steps.groups, strict=False):
        reply = group.completions[0]
        ids = processor.tokenizer.encode(f"{reply.text}<|im_end|>\n", add_special_tokens=False)
        given = seeing.followed_by(seeing.inputs(processor, prompt), ids)
        expected = model.model(**given).last_hidden_state[0, -1] @ head[0]
        assert reply.reward == pytest.approx(expected.item(), abs=1e-4) and reply.reward


@pytest.mark.parametrize("name", FAMILIES)
def test_grpo_samples_with_the_images(job, seer, name):
    seen = []

    def by_image(completion_ids, images):
        seen.extend(map(len, images))
        return [ids[0] % 7 for ids in completion_ids]

    rollout = {"samples": 3, "max_new_tokens": 6, "top_k": 4}
    step = FirstStep(
        job("grpo", name, ASKED, rewards=[by_image], rollout=rollout, data__shuffle=False)
    )
    (stock, processor), terms = stock_of(seer(name)), []
    for prompt, group in zip(PROMPTS, step.groups, strict=True):
        for reply in group.completions:
            # The stock model refuses a placeholder that has no image.
            ids = list(np.split(reply.ids, (reply.ids == 260).nonzero()[0][:1])[0])
            logprobs = seeing.logprobs(stock, processor, prompt, ids) if ids else torch.zeros(0)
            assert reply["sampler_logprobs"][: len(ids)] == pytest.approx(
                logprobs.tolist(), abs=1e-4
            )
            terms.append(-reply["advantage"] * logprobs)
    loss = torch.cat(terms).mean()
    metrics = step.assert_gradient(
        stock,
        loss
        - loss.detach()
        + sum(-c["advantage"] * c.weight * len(c.ids) for g in step.update for c in g.completions),
    )
    assert metrics["sampler/logprob_gap"] < 1e-4 and seen == [1] * 6 + [0] * 3 + [2] * 3
    sampler = step.trainer.rollouts.sampler.sampler
    assert type(sampler) is (BatchSampler if name == "qwen3_5" else PagedSampler)


def test_a_sampled_placeholder_is_a_token_like_any_other(job):
    step = FirstStep(
        job(
            "grpo",
            "qwen3_vl",
            ASKED[:2],
            rollout={"samples": 32, "max_new_tokens": 24, "temperature": 3},
        )
    )
    assert any(260 in line["completion_ids"][:-1] for line in step.rollouts)
    assert step.trainer.forward_backward(step.update)["sampler/logprob_gap"] < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_the_adapter_and_the_export_fit_the_published_class(job, seer, name, tmp_path):
    base = Path(seeing.make_model(tmp_path / "base", name))
    if name == "qwen3_5":
        weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
        save_file(weights, base / "model.safetensors", {"format": "pt"})
    result = trueup.train(job(model=str(base), lora=True, train__lr=0.01))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        adapted = seeing.load(result.model)
    saved = load_file(result.model / "adapter_model.safetensors")
    trained = {k.replace(".default", "") for k, p in adapted.named_parameters() if p.requires_grad}
    assert trained == saved.keys() and not any("vis" in key for key in saved)

    folder = trueup.export(result.output, tmp_path / "export")
    given = seeing.inputs(seeing.processor_of(folder), PROMPTS[3])
    found, expected, before = (
        m(**given).logits for m in (seeing.load(folder), adapted, seeing.load(base))
    )
    assert naive.relative_error(found, expected) < 1e-5 < 1e-2 < naive.relative_error(found, before)
    keys = [
        {key for file in f.glob("*.safetensors") for key in load_file(file)} for f in (folder, base)
    ]
    assert keys[0] == keys[1]
    for file in base.glob("*processor_config.json"):
        assert (folder / file.name).read_bytes() == file.read_bytes()


def test_an_adapter_of_the_text_model_alone_still_trains(job, seer, tmp_path):
    text_model = AutoModelForCausalLM.from_pretrained(seer("qwen3_5"))
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(text_model, settings).save_pretrained(tmp_path)
    step, stock = FirstStep(job(model=str(tmp_path), rows=tiny.CONVERSATIONS)), naive.load(tmp_path)
    step.assert_gradient(stock, naive.sft_loss(stock, seer("qwen3_5"), tiny.CONVERSATIONS))


@pytest.mark.slow
def test_two_processes_of_which_one_has_no_image(job, seer):
    rows = CHATS[1:3]
    cases = [(name, "fsdp", tower) for name in seeing.FAMILIES for tower in (None, True)]
    cases += [("gemma3", "ddp", True), ("gemma3", "zero2", None)]
    jobs = {
        (name, layout, tower): job(
            "sft", name, rows, parallel=LAYOUTS[layout], vision__train=tower, **SGD
        )
        for name, layout, tower in cases
    }
    sampled = {
        n: job("grpo", n, ASKED[1:3], parallel=LAYOUTS["fsdp"], lora=True)
        for n in ("qwen3_vl", "qwen3_5")
    }
    adapted = {"lora": True, "vision__train": True, "train__steps": 2, "train__lr": 0.1}
    adapted = {"name": "qwen3_vl", "rows": rows} | SGD | adapted
    results = on_processes(
        2, jobs | sampled | {"adapted": job(parallel=LAYOUTS["fsdp"], **adapted)}
    )
    alone, shared = (
        naive.weights(seeing.load(r.model))
        for r in (trueup.train(job(**adapted)), results["adapted"])
    )
    assert naive.relative_error(shared, alone) < 1e-5
    for (name, _, tower), result in ((case, results[case]) for case in cases):
        assert not isinstance(result, UserError), result
        stock, processor = stock_of(seer(name), bool(tower))
        loss = seeing.sft_loss(stock, processor, rows)
        assert_took_gradient(result, stock, loss, load=lambda f: stock_of(f, bool(tower))[0])  # noqa: B023
        assert json.loads((result.output / "environment.json").read_text())["attention"] == "packed"
    assert all(results[name].metrics[0]["sampler/logprob_gap"] < 1e-4 for name in sampled)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(config):
    """Each row's tokens, and its images' pixels."""
    own = Job(config, training=True)
    return [
        (
            own.template.plain_ids(g.prompt),
            [np.asarray(image()).tolist() for image in g.row.images.values()],
        )
        for g in own.batches.groups
    ]


def test_every_way_to_give_an_image_gives_the_same_row(job, tmp_path):
    image, reply = picture(0), {"role": "assistant", "content": "A"}
    (expected,) = read(job(rows=[{"messages": [asking(image, "Q"), reply]}]))
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics/a b.png").write_bytes(content := encoded(image))
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"

    def with_part(part):
        return {
            "messages": [{"role": "user", "content": [part, {"type": "text", "text": "Q"}]}, reply]
        }

    rows = [
        {"messages": tiny.chat("<image>Q", "A"), "images": ["pics/a b.png"]},  # LLaMA-Factory
        {
            "conversations": [
                {"from": "human", "value": "<image>Q"},
                {"from": "gpt", "value": "A"},
            ],
            "image": "pics\\a b.png",
        },
        with_part({"type": "image"}) | {"images": [str(tmp_path / "pics/a b.png")]},  # TRL
        {"question": "Q", "answer": "A", "Image": url},
        with_part({"type": "image_url", "image_url": {"url": url}}),  # OpenAI
        with_part({"type": "image", "image": (tmp_path / "pics/a b.png").as_uri()}),
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rows.csv").write_text(
        'question,answer,images\nQ,A,pics/a b.png\nQ,A,"[""pics/a b.png""]"\n'
    )
    table = datasets.Dataset.from_list([{"question": "Q", "answer": "A", "image": image}])
    table.to_parquet(tmp_path / "rows.parquet")
    sources = [str(tmp_path / f"rows.{kind}") for kind in ("jsonl", "csv", "parquet")]
    sources += [{"rows": table}, {"rows": [{"question": "Q", "answer": "A", "image": content}]}]
    assert read(job(rows=sources)) == [expected] * 11


def test_images_are_read_as_people_see_them(job):
    flat = np.zeros((16, 24, 3), np.uint8)
    flat[:8], flat[8:, :8] = (255, 0, 0), (255, 255, 255)
    image, turned = Image.fromarray(flat), Image.Exif()
    turned[0x0112] = 6
    clear = image.convert("RGBA")
    clear.paste((0, 9, 0, 0), (0, 8, 8, 16))
    deep = Image.fromarray(np.full((16, 24), 0x8000, np.uint16))
    files = [
        encoded(image.rotate(90, expand=True), exif=turned),
        encoded(image.quantize()),
        encoded(clear),
        encoded(image.convert("CMYK"), "TIFF"),
        encoded(deep),
    ]
    rows = read(job(rows=[{"question": "Q", "answer": "A", "image": file} for file in files]))
    assert [images for _, images in rows[:4]] == [[flat.tolist()]] * 4
    assert rows[4][1] == [[[[128] * 3] * 24] * 16]
    ((_, (small,)),) = read(
        job(rows=[{"question": "Q", "answer": "A", "image": files[0]}], vision__max_pixels=96)
    )
    assert np.shape(small) == (8, 12, 3)


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ({"image": "gone.png"}, r"row 1: its image gone\.png cannot be read: there is no file"),
        ({"image": b"\0text"}, "it is not one of JPEG"),
        ({"image": encoded(picture(0, (99, 99)))[:999]}, "cannot be read: image file is truncated"),
        (
            {"image": "http://127.0.0.1:1/a.png?key=1"},
            r"a\.png cannot be read: .* vision\.fetch=true",
        ),
        ({"question": "<image><image>", "image": picture(0)}, "2 placeholders for images, and 1"),
        ({"question": "<image>"}, "1 placeholders for images, and 0"),
        ({"answer": "<image>"}, "spells the model's token for an image"),
        ({"video": "a.mp4"}, "the column video, which the model cannot read"),
    ],
)
def test_bad_rows(job, row, says):
    with pytest.raises(UserError, match=says):
        read(job(rows=[{"question": "Q", "answer": "A"} | row]))


def test_settings_that_cannot_work(job, configure, model):
    for config, says in [
        (configure(data__train=CHATS), "has an image, but .* reads only text"),
        (configure(vision__max_pixels=9), r"vision\.max_pixels has no effect"),
        (job(rows=tiny.CONVERSATIONS, vision__train=True), "no row to train has an image"),
        (job(vision__processor={"do_tiling": False}), r"vision\.processor\.do_tiling is not"),
        (job(parallel__deepspeed=3), "which DeepSpeed cannot take"),
        (
            job("grpo", rows=ASKED, rollout={"engine": "vllm", "servers": "127.0.0.1:1"}),
            "vllm cannot",
        ),
    ]:
        with pytest.raises(UserError, match=says):
            read(config)


def test_an_edited_image_is_noticed_and_a_fetched_one_is_kept(job, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (file := tmp_path / "rows.csv").write_text("question,answer,image\nQ,A,a.png\n")
    before = Job(config := job(rows=str(file)), training=True)
    picture(1, (16, 16)).save(tmp_path / "a.png")
    assert (
        Job(config, training=True).batches.groups.fingerprint != before.batches.groups.fingerprint
    )
    assert read(config) == read(
        job(rows=[{"question": "Q", "answer": "A", "image": picture(1, (16, 16))}])
    )
    before.batches.groups[0]
    with pytest.raises(UserError, match="its image has changed since the job began"):
        next(iter(before.album.values()))()

    with HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()  # only once
        rows = [
            {
                "question": "Q",
                "answer": "A",
                "image": f"http://127.0.0.1:{server.server_port}/a.png",
            }
        ]
        assert read(job(rows=rows, vision__fetch=True)) == read(config)


def test_check_the_report_and_predict_show_the_images(job, capsys, tmp_path):
    settings = {"data__eval": ASKED[:2], "rewards": ["exact"], "rollout__max_new_tokens": 3}
    config = job(vision__processor={"do_image_splitting": False}, lora=True, **settings)
    trueup.check(config)
    shown = capsys.readouterr().out
    assert "an image of 24 by 16 pixels" in shown and shown.count("(4 tokens of an image)") == 3
    result = trueup.train(config)
    assert (result.output / "report.html").read_text().count("data:image/jpeg;base64,") >= 2
    assert not json.loads((result.model / "preprocessor_config.json").read_text())[
        "do_image_splitting"
    ]
    answering = config.replace({"model": str(result.output), "output": str(tmp_path / "a.jsonl")})
    model, processor = seeing.load(result.model), seeing.processor_of(result.model, config.model)
    for prompt, line in zip(PROMPTS, tiny.read_lines(trueup.predict(answering)), strict=False):
        ids = model.generate(**seeing.inputs(processor, prompt), max_new_tokens=3, do_sample=False)
        assert line["prediction_ids"] == ids[0, -3:].tolist() and "<image>" in str(line["prompt"])


def first_group(job, rows, method="sft", **changes):
    return Job(job(method, "gemma3", rows, **changes), True).batches.groups[0]


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_an_image_under_another_name_is_not_passed_over(job, tmp_path, method):
    picture(0).save(path := tmp_path / "a.PNG")
    for cell in (picture(0), str(path)):
        rows = [{"question": "What?", "answer": "1", "Photo": cell}]
        with pytest.raises(UserError, match=r"data\.columns\.images=Photo"):
            first_group(job, rows, method)
    assert first_group(job, rows, method, data__columns={"images": "Photo"}).row.images
    assert not first_group(job, rows, method, data__columns={"images": None}).row.images


def test_an_answer_beside_an_image_is_not_taken_for_base64(job):
    answer = "the cat sat " * 30
    rows = [{"question": "Read.", "image": picture(0), "answer": answer, "hint": "data: 3"}]
    columns = first_group(job, rows, "grpo").row.columns
    assert (columns["answer"], columns["hint"], columns["image"]) == (answer, "data: 3", "<image>")


def test_rl_shows_the_images_of_every_turn(job):
    turns = tiny.chat("<image>a", "b", "<image>c", "d")
    meant = [asking(picture(0), "a"), turns[1], asking(picture(1), "c")]
    given = first_group(job, [{"messages": turns, "images": [picture(0), picture(1)]}], "grpo")
    assert tiny.plain(given) == tiny.plain(
        first_group(job, [{"prompt": meant, "answer": "d"}], "grpo")
    )


def test_images_in_a_data_frame_and_in_parts_with_no_type(job):
    turns, row = tiny.chat("a", "b"), {"prompt": "a", "completion": "b", "image": picture(0)}
    parts = turns[0] | {"content": [{"image": picture(0)}, {"text": "a"}]}
    ways = [[{"messages": [one, turns[1]]}] for one in (parts, turns[0] | {"images": picture(0)})]
    for rows in (pd.DataFrame([row]), *ways):
        assert tiny.plain(first_group(job, rows)) == tiny.plain(first_group(job, [row]))


def test_an_images_scale_and_a_template_change_no_question(job):
    rows = [{"prompt": "What?", "completion": "b", "image": picture(n)} for n in range(2)]
    changes = {"vision__max_pixels": 100, "data__prompt_template": "Say: {prompt}"}
    jobs = (Job(job("sft", "gemma3", rows, **own), True) for own in ({}, changes))
    first, second = (own.batches.groups.prompt_keys.tolist() for own in jobs)
    assert first == second
    assert len(set(first)) == 2
