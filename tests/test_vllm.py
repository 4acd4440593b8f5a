"""Sampling through servers that speak vLLM's protocol."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import many
import naive
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from steps import SGD, checkpoint, rollouts
from tiny_vllm import ONE_AT_A_TIME, Refused, TinyVllm, Wire
from transformers import GenerationConfig

import trueup
from trueup import UserError
from trueup import device as devices
from trueup.rollout.sampling import Request
from trueup.rollout.sampling.vllm import SyncFolder
from trueup.rollout.sampling.vllm import server as protocol
from trueup.training.assemble import Learner
from trueup.training.job import Job

FLAGS = "--dtype float32 --logprobs-mode processed_logprobs --enable-lora"
COMMAND = "VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {} " + FLAGS
MOVING = {"train__steps": 2, "train__lr": 1e-2}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def serve(model, monkeypatch):
    monkeypatch.setattr(protocol, "BACKOFF_SECONDS", 0)
    with ExitStack() as held:

        def start(folder=model, command=COMMAND):
            server = held.enter_context(TinyVllm())
            held.callback(server.shutdown)
            return server.start(command.format(folder))

        yield start


def on(*servers, **rollout):
    settings = {"engine": "vllm", "servers": [server.url for server in servers]} | rollout
    return {f"rollout__{name}": value for name, value in settings.items()}


def gap(result):
    return max(line.get("sampler/logprob_gap", 0) for line in result.metrics)


def same_weights(*results):
    return torch.equal(*(naive.weights(naive.load(result.model)) for result in results))


def refusal(run):
    """The message, and the command in it."""
    with pytest.raises(UserError) as raised:
        run()
    return str(raised.value), str(raised.value).splitlines()[-1].strip()


@pytest.mark.parametrize("kind", ["full", "new", "carried", "stacked", slow("merged")])
def test_the_server_samples_from_the_newest_weights(train, serve, model, adapter, kind):
    settings = {
        "full": {},
        "new": {"lora": True},
        "carried": {"model": adapter},
        "stacked": {"model": adapter, "lora": {"rank": 8}},
        "merged": {"model": adapter, "lora": None},
    }[kind]
    server = serve()
    result = train("grpo", **settings, **on(server), **MOVING, checkpoint__every=1)
    assert gap(result) < 1e-5
    assert result.metrics[1]["timing/sync"] > 0
    assert len(server.adapters) == (kind not in ("full", "merged"))

    def entropy(folder):
        stock, lines = naive.load(folder), rollouts(result, 2)
        found = [naive.logprobs(stock, x["prompt_ids"], x["completion_ids"]) for x in lines]
        return pytest.approx(-torch.cat(found).mean().item(), abs=1e-4)

    first_step = result.output / "checkpoints/step-1/model"
    assert result.metrics[1]["policy/entropy"] == entropy(first_step)
    assert result.metrics[1]["policy/entropy"] != entropy(settings.get("model", model))


@pytest.mark.parametrize("lora", [True, slow(None)])
def test_new_tokens_past_the_embedding_get_a_model_to_serve(train, serve, lora):
    server, tokens = serve(), [f"<t{n}>" for n in range(6)]
    run = partial(train, "grpo", lora=lora, special_tokens=tokens, **on(server), **MOVING)
    server.start(refusal(run)[1])
    assert server.model.config.vocab_size == 266
    assert gap(run()) < 1e-5


@pytest.mark.slow
def test_scaled_rope_gets_a_model_to_serve(train, serve):
    server, scaling = serve(), {"rope_type": "linear", "factor": 4}
    run = partial(train, "grpo", lora=True, rope_scaling=scaling, **on(server), **MOVING)
    server.start(refusal(run)[1])
    assert gap(run()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "gpt2", "dora", "head"])
def test_an_adapter_that_vllm_cannot_load_is_merged(train, serve, family, tmp_path, name):
    base = start = family("qwen2" if name in ("dora", "head") else name)
    lora = {"targets": ["q_proj", "lm_head"]} if name == "head" else {}
    if name == "dora":
        start, config = tmp_path, LoraConfig(use_dora=True, target_modules=["q_proj"])
        get_peft_model(naive.load(base), config).save_pretrained(start)
    server = serve(base, COMMAND.removesuffix("--enable-lora") + "--max-model-len 1024")
    assert gap(train("grpo", model=start, lora=lora, **on(server), **MOVING)) < 1e-5


def test_a_tied_head_that_is_never_reloaded_is_refused(train, serve):
    server = serve()
    server.device = "cpu"
    with pytest.raises(UserError, match="never reloads a head"):
        train("grpo", **on(server))
    assert gap(train("grpo", lora=True, **on(server))) < 1e-5


def test_ids_that_are_no_token_are_banned(train, serve, tmp_path):
    server = serve(folder := tiny.make_model(tmp_path, vocab_size=3 * tiny.VOCABULARY))
    server.bans = True
    result = train("grpo", model=folder, data__train=tiny.PROMPTS[:2], **on(server))
    assert max(max(line["completion_ids"]) for line in rollouts(result)) < len(server.tokenizer)


@pytest.mark.slow
def test_an_adapter_that_would_untie_the_head_is_refused(train, serve):
    with pytest.raises(UserError, match="embedding and head tied"):
        train("grpo", lora={"targets": "lm_head"}, **on(serve()))


@pytest.mark.parametrize("method", ["grpo", "gpg", "ppo"])
def test_a_batch_sampled_ahead_is_corrected_for_its_older_weights(train, serve, model, method):
    settings = {"grpo": {"grpo__kl": 0.5}, "gpg": {}, "ppo": {}}[method] | SGD
    settings |= on(serve(), ahead=True) | {"train__steps": 2, "checkpoint__every": 1}
    result = train(method, **settings)
    first, now = naive.load(model), naive.load(result.output / "checkpoints/step-1/model")
    lines = rollouts(result, 2)
    if method == "ppo":
        pair = now, naive.values_by(now, checkpoint(result.output)["critic_head.weight"])
        loss = naive.ppo_loss(pair, pair, first, lines, kl=0.05, sampler=first)
    elif method == "gpg":
        loss = naive.gpg_loss(now, lines, sampler=first)
    else:
        loss = naive.grpo_loss(now, lines, sampler=first, reference=first, kl=0.5)
    assert max(naive.importance(now, first, line).max() for line in lines) == 2
    moved = naive.weights(now) - naive.weights(naive.load(result.model))
    assert naive.relative_error(moved, naive.gradient(now, loss)) < 1e-4


def test_the_next_batch_is_under_way_during_the_update(train, serve, monkeypatch):
    server, update, overlaps = serve(), trueup.training.loop.update, []
    arrived, updated = threading.Event(), threading.Event()

    def hold(body):
        if server.version.endswith("-1") and sum(b["max_tokens"] == 12 for b in server.asked) == 5:
            arrived.set()
            updated.wait(30)

    def watched(*arguments):
        overlaps.append(arrived.wait(30))
        updated.set()
        return update(*arguments)

    server.before_completion = hold
    monkeypatch.setattr(trueup.training.loop, "update", watched)
    train("grpo", **on(server, ahead=True), **MOVING)
    assert overlaps == [True, True]
    assert sum(body["max_tokens"] == 12 for body in server.asked) == 10  # none after the last step


@pytest.mark.parametrize(
    ("ahead", "lora"), [(True, True), slow(True, None), (False, None), slow(False, True)]
)
def test_a_resume_on_another_server_ends_the_same(configure, interrupt, serve, ahead, lora):
    settings = {"lora": lora, "train__steps": 3, "train__lr": 1e-2, "train__batch_size": 2}
    settings |= {"checkpoint__every": 1, "gpg__min_valid": 1.0}
    whole = trueup.train(configure("gpg", **settings, **on(serve(), ahead=ahead)))
    broken = configure("gpg", **settings, **on(serve(), ahead=ahead))
    interrupt(broken, after=2)
    resumed = trueup.train(broken.replace({"rollout.servers": [serve().url]}))
    assert max(line["groups/rounds"] for line in whole.metrics) > 1
    assert [x["epoch"] for x in resumed.metrics] == [x["epoch"] for x in whole.metrics]
    assert same_weights(resumed, whole)


def test_servers_share_whole_groups_and_change_nothing(train, serve):
    alone, *two = serve(), serve(), serve()
    one, shared = (train("grpo", **on(*some), **MOVING) for some in ([alone], two))
    assert same_weights(one, shared)
    groups = [[body["n"] for body in server.asked if body["max_tokens"] == 12] for server in two]
    assert groups == [[4] * 6, [4] * 4]


def test_only_our_settings_shape_the_samples(train, serve, model, tmp_path, capsys):
    opinionated = shutil.copytree(model, tmp_path / "model")
    GenerationConfig(do_sample=True, top_k=2).save_pretrained(opinionated)
    server, stops = serve(opinionated), list("abcdefghijklmnopqrstuvwxyz")
    server.defaults.eos_token_id = tiny.VOCABULARY - 1
    settings = {"model": opinionated, "data__eval": tiny.PROMPTS}
    result = train("grpo", **settings, **on(server, temperature=0.5, stop=stops))
    assert gap(result) < 1e-5
    ours = train("grpo", **settings, rollout__temperature=0.5, rollout__stop=stops)
    assert result.metrics[0] == ours.metrics[0]  # greedy, so the engines must agree
    assert {line["finished"] for line in rollouts(result)} == {True, False}

    cut = train("grpo", model=opinionated, **on(server, top_p=0.8))
    assert 0.1 < gap(cut) < -torch.tensor(0.8).log()
    assert "drifted apart" not in capsys.readouterr().err


def test_a_prompt_keeps_its_draws_its_limit_and_top_k(configure, serve):
    config = configure("grpo", **on(serve(), serve()))
    sampler = Learner(Job(config, training=True)).sampler
    prompts = [list(range(50, 50 + size)) for size in (5, 14, 16, 20)]
    request = Request(prompts, 2, 9, 1.0, key=(1,), numbers=range(10, 14), most_tokens=20)

    def ids(**changes):
        return [
            [c.ids.tolist() for c in own] for own in sampler.sample(replace(request, **changes))
        ]

    whole = ids()
    assert [max(map(len, own)) for own in whole] == [9, 6, 4, 1]
    assert ids(prompts=prompts[1:], numbers=range(11, 14)) == whole[1:]
    assert ids(prompts=prompts[1:], numbers=()) != whole[1:]
    assert ids(top_k=1) == ids(temperature=0) != whole


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("VLLM_SERVER_DEV_MODE=1", "", "lacks VLLM_SERVER_DEV_MODE=1"),
        ("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "", "lacks VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("--enable-lora", "", "lacks --enable-lora"),
        ("processed_logprobs", "raw_logprobs", "ignore the temperature"),
        ("float32", "bfloat16", "computes in bfloat16, and the trainer in float32"),
        ("{}", "{} --max-model-len 43", "takes 43 tokens, and this job needs 44"),
        ("{}", "{} --max-lora-rank 8", "up to rank 8, and this job needs 16"),
        ("{}", "{} --quantization fp8", "is quantized, with fp8"),
        ("{}", "{} --lora-target-modules o_proj", "--lora-target-modules"),
        ("{}", "{} --generation-config elsewhere", "cut completions short"),
    ],
)
def test_a_server_with_the_wrong_flags_is_refused_before_loading(
    train, serve, adapter, monkeypatch, old, new, says
):
    server = serve(command=COMMAND.replace(old, new))
    monkeypatch.setattr("trueup.training.assemble.Loader", None)
    message, _ = refusal(partial(train, "grpo", model=adapter, lora={"rank": 8}, **on(server)))
    assert says in message


def test_another_model_is_refused_with_a_command_that_works(train, serve, family, model, tmp_path):
    server = serve(family("qwen2"))
    run = partial(train, "grpo", lora={"rank": 20}, **on(server))
    message, command = refusal(run)
    assert f"serves {family('qwen2')}, not {model}" in message
    assert f"--host 127.0.0.1 --port {server.server_port}" in command

    other = tiny.make_model(tmp_path, initializer_range=0.16)
    server.start(command.replace(model, f"{other} --served-model-name {model}"))
    assert "has another model: it gives outputs that are off" in refusal(run)[0]
    server.start(command)
    assert gap(run()) < 1e-5
    train("grpo", **on(server))
    assert "holds the weights of an earlier job" in refusal(run)[0]


def test_every_unreachable_server_is_named(command, model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}')
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{held.getsockname()[1]}" for held in (closed, silent)]
        job = ["method=grpo", f"model={model}", "output=run", "data.train=rows.jsonl"]
        job += ["rewards=[format]", "rollout.engine=vllm", "rollout.timeout=0.2"]
        status, _, err = command("train", *job, f"rollout.servers={','.join(urls)}")
    assert status == 2
    assert f"{urls[0]} cannot be reached" in err
    assert f"{urls[1]} gave no answer in 0.2 s" in err
    assert err.count(f"vllm serve {model} --host 127.0.0.1") == 2


@pytest.mark.parametrize(
    ("rollout", "says"),
    [
        ({"engine": "vllm"}, "needs rollout.servers"),
        ({"servers": "a:1"}, "rollout.servers has no effect with rollout.engine builtin"),
        ({"ahead": True}, "rollout.ahead has no effect"),
        ({"engine": "vllm", "servers": "a:1", "kv_memory_gb": 1}, "kv_memory_gb has no effect"),
        ({"engine": "vllm", "servers": 8000}, "'8000' is not an address"),
        ({"engine": "vllm", "servers": "ftp://a:1"}, "is not an address"),
        ({"engine": "vllm", "servers": "a:port"}, "is not an address"),
        ({"engine": "vllm", "servers": ["a:1", "http://a:1/v1/"]}, "http://a:1 is named twice"),
    ],
)
def test_mistaken_settings(configure, rollout, says):
    with pytest.raises(UserError, match=says):
        configure("grpo", rollout=rollout)


@pytest.mark.parametrize("lora", [None, True])
def test_a_busy_or_restarted_server_changes_nothing(train, serve, at_step, capsys, lora):
    server = serve()
    run = partial(train, "grpo", lora=lora, **on(server), **MOVING)
    calm, faults = run(), []

    def fail(body):
        with ONE_AT_A_TIME:
            fault = faults.pop() if faults else None
            if fault == "restart":
                server.start(server.command)
        if fault:
            raise ConnectionResetError if fault == "restart" else Refused(503, "Busy")

    server.before_completion = fail
    at_step(1, lambda: faults.extend(["restart", "busy", "busy"]))
    assert same_weights(run(), calm)
    assert "has lost this job's weights" in capsys.readouterr().err


def test_a_server_that_hangs_ends_the_run(train, serve, at_step, monkeypatch):
    server, released = serve(), threading.Event()
    call = protocol.Server._call

    def hang():
        server.before_completion = lambda body: released.wait()
        monkeypatch.setattr(protocol.Server, "_call", impatient)

    def impatient(self, path, *arguments, **options):
        self.timeout = 0.05 if path == "/v1/completions" else self.timeout
        return call(self, path, *arguments, **options)

    at_step(1, hang)
    message, _ = refusal(partial(train, "grpo", **on(server, retries=1), **MOVING))
    released.set()
    assert "no answer in 0.05 s (rollout.timeout)" in message


def test_a_killed_jobs_weights_are_swept_and_a_running_ones_stay(tmp_path):
    running = SyncFolder(tmp_path)
    killed = shutil.copytree(running.path, f"{running.path}x")
    (tmp_path / "mine").mkdir()
    SyncFolder(tmp_path)
    assert {*tmp_path.iterdir()} == {running.path, tmp_path / "mine"}, killed


@pytest.mark.slow
def test_check_and_eval(configure, serve, adapter):
    settings = {"model": adapter, "data__eval": tiny.PROMPTS}
    config = configure("grpo", **settings, **on(serve(), ahead=True))
    assert trueup.check(config).proofs["sampler equals trainer"] < 1e-5
    assert trueup.evaluate(config) == trueup.evaluate(configure("grpo", **settings))


@pytest.mark.slow
def test_every_backend_takes_the_run_of_one_process(configure, serve):
    kinds = {"full": {}, "lora": {"lora": True}, "merged": {"lora": True, "special_tokens": "<t>"}}
    layouts = {name: many.LAYOUTS[name] for name in ("ddp", "fsdp", "zero2", "zero3")}
    layouts["sequence"] = {"backend": "ddp", "sequence": 2}

    def job(kind, lr=0.1, **more):
        settings = SGD | {"train__steps": 3, "train__lr": lr, "data__eval": tiny.PROMPTS[:2]}
        return configure("grpo", **kinds[kind], **settings, **on(serve(), ahead=True), **more)

    jobs = {(kind, n): job(kind, parallel=layouts[n]) for kind in kinds for n in layouts}
    jobs["refused"] = configure("grpo", **on(serve(command=COMMAND + " --max-model-len 9")))
    found = many.on_processes(2, jobs)
    assert "takes 9 tokens" in str(found["refused"])
    for kind in kinds:
        expected, unmoved = trueup.train(job(kind)), trueup.train(job(kind, lr=0))
        for name in layouts:
            many.assert_same_run(found[kind, name], expected, unmoved)


@pytest.fixture
def with_nccl(monkeypatch):
    """For the weights' route alone: the trainer still computes as a CPU does."""
    gpu = SimpleNamespace(is_gpu=lambda _: True, visible_devices=devices.visible_devices)
    for module in ("", ".needs"):
        monkeypatch.setattr(f"trueup.rollout.sampling.vllm{module}.devices", gpu)
    monkeypatch.setattr("trueup.distributed.nccl.Broadcaster", Wire)
    return COMMAND + """ --weight-transfer-config '{{"backend": "nccl"}}'"""


@pytest.mark.parametrize("name", ["llama", slow("mixtral")])
def test_whole_weights_go_from_memory(train, serve, with_nccl, family, at_step, name):
    folder = family(name)
    servers = serve(folder, with_nccl), serve(folder, with_nccl)
    at_step(2, lambda: servers[1].start(servers[1].command))  # so it has to join again
    result = train("grpo", model=folder, **on(*servers), **MOVING | {"train__steps": 3})
    assert gap(result) < 1e-5
    assert all(s.received and s.weights == folder and not s.is_paused for s in servers)


@pytest.mark.parametrize("fault", ["lacks --weight-transfer-config", "unhandled system error"])
def test_the_disk_is_the_fall_back(train, serve, with_nccl, monkeypatch, capsys, model, fault):
    def connect(*_):
        raise RuntimeError(fault)

    monkeypatch.setattr(Wire, "connect", connect)
    server = serve(command=COMMAND if "lacks" in fault else with_nccl)
    assert gap(train("grpo", **on(server), **MOVING)) < 1e-5 and server.weights != model
    assert capsys.readouterr().err.count(fault) == 1


def test_a_server_that_restarts_while_it_samples_gets_the_weights_from_disk(
    train, serve, with_nccl
):
    server = serve(command=with_nccl)

    def restart(body):
        with ONE_AT_A_TIME:
            if server.version.endswith("-2"):
                server.before_completion = lambda _: None
                server.start(server.command)

    server.before_completion = restart
    assert gap(train("grpo", **on(server), **MOVING | {"train__steps": 3})) < 1e-5


@pytest.mark.parametrize(
    ("visible", "has", "lacks"),
    [
        ("4567", ["DEVICES=6 ", "DEVICES=7 ", "--weight-transfer-config"], "utilization"),
        ("0", ["DEVICES=0 ", "--gpu-memory-utilization 0.3"], "transfer"),
    ],
)
def test_the_commands_leave_the_trainers_gpus_free(train, serve, with_nccl, visible, has, lacks):
    from trueup.rollout.sampling.vllm import needs

    needs.devices.visible_devices = lambda _: ("CUDA_VISIBLE_DEVICES", list(visible))
    servers = [serve(command="vllm serve {} --dtype float16") for _ in range(2)]
    said, _ = refusal(partial(train, "grpo", **on(*servers)))
    assert all(words in said for words in has) and lacks not in said


def test_vllms_limits(train, serve):
    with pytest.raises(UserError, match=r"rollout\.temperature is 2\.5, but vLLM takes only"):
        train("grpo", **on(serve(), temperature=2.5))
    lines = rollouts(train("grpo", **on(serve(), stop=list("bcdfgaeiou"), max_new_tokens=30)))
    assert not any(set(line["completion"][:-1]) & set("bcdfgaeiou") for line in lines)


@pytest.mark.parametrize("lora", [True, None])
def test_a_named_folder_is_as_readable_as_its_parent(train, serve, tmp_path, at_step, lora):
    def look():
        (own,) = tmp_path.glob("trueup-weights-*")
        paths = (own, *own.glob("trueup-*"), *own.glob("trueup-*/*"))
        modes.extend(path.stat().st_mode & 0o044 for path in paths)

    modes, mask = [], os.umask(0o022)
    tmp_path.chmod(0o755)
    at_step(1, look)
    train("grpo", lora=lora, **on(serve(), sync_folder=str(tmp_path)))
    os.umask(mask)
    assert len(modes) > 3 and set(modes) == {0o044}
    assert (private := SyncFolder(None)).path.stat().st_mode & 0o077 == 0 and private.lock.is_locked
