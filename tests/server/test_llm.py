"""The Python API, on two ranks."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading

import numpy
import psutil
import pytest

from oarlock import LLM, SamplingParams, StructuredOutputsParams
from support.api import CHAT, Api, user
from support.servers import Server, free_port, group_flags, is_running, wait_for

GREEDY = SamplingParams(temperature=0, max_tokens=8)
SETTINGS = {"dtype": "float32", "max_model_len": 256, "num_gpu_blocks_override": 64}
SCRIPT = """
import json, sys, psutil
from oarlock import LLM

llm = LLM(sys.argv[1], dtype="float", trust_remote_code=True, swap_space=4, quantization=None,
          served_model_name="tiny", cpu_offload_gb=0.0, kv_cache_memory_bytes=1e7)
[output] = llm.generate("A river is")
children = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([output.finished, "torch" in sys.modules, children]))
"""


@pytest.fixture(scope="module")
def llm(tiny):
    """This process leads, and `oarlock serve` is the second node."""
    port = free_port(2)
    flags = [word for name, value in SETTINGS.items() for word in ("--" + name.replace("_", "-"), value)]
    with (
        Server(tiny, *flags, *group_flags(2, 2, 1, port)) as worker,
        LLM(
            tiny, tensor_parallel_size=2, nnodes=2, master_port=port, enable_prompt_embeds=True, **SETTINGS
        ) as llm,
    ):
        llm.worker = worker
        yield llm


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def test_every_form_of_prompt_gets_the_servers_answer(llm, api):
    ids, expected = api.tokenize("A river is"), api.tokens()
    forms = ["A river is", {"prompt": "A river is"}, {"prompt_token_ids": numpy.array(ids)}, ids]
    outputs = llm.generate(forms, GREEDY)
    assert tokens(outputs) == [expected] * 4 == tokens(llm.generate(ids, GREEDY)) * 4
    assert (outputs[0].prompt, outputs[0].prompt_token_ids) == ("A river is", ids)
    assert outputs[0].outputs[0].text == api.choice()["text"]
    assert tokens(llm.chat(user("Good morning"), GREEDY)) == [api.tokens(CHAT)]
    assert tokens(llm.chat([user("Good morning")] * 2, GREEDY)) == [api.tokens(CHAT)] * 2
    assert tokens(llm.chat(iter([user("Good morning")] * 2), GREEDY)) == [api.tokens(CHAT)] * 2
    assert tokens(llm.generate(iter(forms), GREEDY, priority=numpy.arange(4))) == [expected] * 4
    assert llm.generate([]) == []
    assert llm.get_tokenizer().encode("A river is") == ids


def test_embeddings_are_answered_as_their_tokens_are(llm, tiny):
    from safetensors.torch import load_file

    embeds = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"][[40, 41, 42]]
    assert tokens(llm.generate({"prompt_embeds": embeds}, GREEDY)) == tokens(
        llm.generate([40, 41, 42], GREEDY)
    )


def test_many_prompts_come_back_in_order_with_their_own_parameters(llm, capsys):
    params = [SamplingParams(max_tokens=1 + i % 3, ignore_eos=True) for i in range(600)]
    outputs = llm.generate([str(i) for i in range(600)], params)
    assert [output.prompt for output in outputs] == [str(i) for i in range(600)]
    assert list(map(len, tokens(outputs))) == [p.max_tokens for p in params]
    assert "600/600" in capsys.readouterr().err


def test_outputs_carry_logprobs_choices_and_constraints(llm):
    choices = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(
        n=3,
        logprobs=2,
        prompt_logprobs=0,
        structured_outputs=choices,
        logit_bias={numpy.int64(9): numpy.float32(1)},
    )
    [output] = llm.generate("A river is", params, use_tqdm=False)
    assert [list(table or ()) for table in output.prompt_logprobs] == [
        [],
        *([id] for id in output.prompt_token_ids[1:]),
    ]
    assert len(output.outputs) == 3
    for choice in output.outputs:
        assert (choice.text in ("yes", "no"), choice.finish_reason) == (True, "stop")
        chosen = [table[id].logprob for id, table in zip(choice.token_ids, choice.logprobs, strict=True)]
        assert choice.cumulative_logprob == sum(chosen)


def test_an_answer_ends_with_the_context(llm):
    assert len(tokens(llm.generate([50] * 250, SamplingParams(max_tokens=999, ignore_eos=True)))[0]) == 6


def test_bad_input_raises_value_error_and_the_next_call_works(llm):
    expected = tokens(llm.generate("a", GREEDY))
    with pytest.raises(ValueError, match=r"256 tokens.* has 300"):
        llm.generate(["fine", "x" * 300])
    bad_prompts = [[-1], "", {"prompt": ["a", "b"]}, {"text": "a"}, {"prompt": object()}, [None], "\ud83d"]
    bad_prompts += [None, b"ab", [b"ab"], {"prompt": "a", "multi_modal_data": []}]
    for prompt in [*bad_prompts, {"prompt": "a", "multi_modal_data": {"image": "a.png"}}]:
        with pytest.raises(ValueError):
            llm.generate(prompt)
    with pytest.raises(ValueError, match="2 items for 1 prompts"):
        llm.generate("a", [GREEDY] * 2)
    with pytest.raises(ValueError, match="must be a SamplingParams"):
        llm.generate("a", {"max_tokens": 1})
    changed = GREEDY.clone()
    changed.top_p = float("nan")
    with pytest.raises(ValueError, match="top_p"):
        llm.chat(user("a"), changed)
    with pytest.raises(ValueError, match="temperature"):
        SamplingParams(temperature=-1)
    assert tokens(llm.generate("a", GREEDY)) == expected
    assert llm.worker.status()["last_failure"] is None


def test_it_works_inside_a_running_loop_and_after_an_interrupt(llm):
    async def cell():
        return llm.generate("a", GREEDY)

    expected = tokens(asyncio.run(cell()))
    endless = SamplingParams(n=2000, max_tokens=250, ignore_eos=True)

    def step():
        return llm.worker.status()["ranks"][0]["step"]

    def interrupt(idle_step):
        wait_for(lambda: step() > idle_step + 20, "the prompts to run")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, args=[step()]).start()
        llm.generate(["a"] * 5, endless)
    signal.signal(signal.SIGINT, handler)
    assert tokens(llm.generate("a", GREEDY)) == expected


def test_it_recovers_from_a_killed_rank(llm):
    expected = tokens(llm.generate("a", GREEDY))
    [rank] = [rank for rank in llm.worker.status()["ranks"] if rank["rank"] == 1]
    os.kill(rank["pid"], signal.SIGKILL)
    assert tokens(llm.generate("a", GREEDY)) == expected


def test_a_script_without_a_main_guard_leaves_no_process(tiny, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = subprocess.run([sys.executable, tmp_path / "script.py", tiny], capture_output=True, text=True)
    assert script.returncode == 0, script.stderr
    finished, imported_torch, children = json.loads(script.stdout)
    assert finished and not imported_torch and children
    wait_for(lambda: not any(is_running(p) for p in psutil.process_iter() if p.pid in children), "their end")


def test_bad_settings_raise_value_error(tiny, tmp_path):
    for settings, cause in [
        ({"dtype": "int8"}, "dtype"),
        ({"colour": 1}, "colour"),
        ({"enable_lora": True}, "lora"),
    ]:
        with pytest.raises(ValueError, match=cause):
            LLM(tiny, **settings)
    with pytest.raises(ValueError, match="absent"):
        LLM(tmp_path / "absent")


def test_a_script_can_be_a_worker_and_a_long_prompt_over_http_hangs_neither_node(tiny):
    port = free_port(2)
    script = "import sys, oarlock\n"
    script += f"oarlock.LLM(sys.argv[1], tensor_parallel_size=2, nnodes=2, node_rank=1, master_port={port})\n"
    script += "sys.exit('only the leader goes on')"
    with subprocess.Popen([sys.executable, "-c", script, tiny]) as worker:
        try:
            with Server(tiny, *group_flags(2, 2, 0, port)) as leader:
                leader.wait_ready()
                message = Api(leader).refusal(prompt=[50] * 3000)["message"]
                assert "2048" in message and "3000" in message
                assert Api(leader).choice()["finish_reason"]
                leader.process.terminate()
                assert worker.wait(120) == 0
        finally:
            worker.kill()
