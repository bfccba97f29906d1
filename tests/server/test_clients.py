"""Other projects' clients, unchanged. `make test-clients` installs them and puts them on the PATH."""

import itertools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.api import SMOLLM, Api
from support.servers import free_port, serve, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a city in Peru"]),
    ("Bees make", ["honey", "milk", "very little steel"]),
    ("Two plus two is", ["four", "five", "twenty-two"]),
    ("The largest planet is", ["Jupiter", "Mars", "the Earth"]),
    ("Owls hunt at", ["night", "noon", "the café"]),
    ("The longest river in Asia is the", ["Yangtze", "Nile", "Amazon"]),
    ("Water freezes into", ["ice", "steam", "sand"]),
    ("The square root of 169 is", ["13", "14", "16"]),
]
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": 0},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    "answers": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}
# A body with fifty random fields is slow to make and is always refused at its first. So each round after the
# first takes a few of the page's fields, and gives a valid prompt to the bodies that have none.
FUZZING_HOOKS = """
import os, random, schemathesis

@schemathesis.hook
def before_load_schema(context, page):
    draw = random.Random(os.environ["ROUND"])
    for name in ("ChatBody", "CompletionBody"):
        body = page["components"]["schemas"][name]
        body["properties"] = dict(draw.sample(sorted(body["properties"].items()), 16))
        body["required"] = []

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        valid = {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}
        case.body = valid | {"max_tokens": 4} | case.body
"""


def run(folder, *command, **environment):
    environment |= {"HF_DATASETS_CACHE": str(folder / "datasets"), "NO_PROXY": "127.0.0.1"}
    result = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]


@pytest.fixture(scope="module")
def exact():
    with serve(
        SMOLLM, "--dtype", "float32", "--max-model-len", 2048, "--num-gpu-blocks-override", 512
    ) as server:
        yield Api(server)


def test_lm_eval_scores_as_with_its_own_back_end(exact, tmp_path):
    rows = [
        {"question": question, "choices": choices, "text": f"{question} {choices[0]}."}
        for question, choices in FACTS
    ]
    (tmp_path / "facts.json").write_text(json.dumps(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.json")}}}
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "{{question}}"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | common | task))

    def evaluate(model, arguments):
        options = ["--tasks", ",".join(TASKS), "--include_path", tmp_path, "--output_path", model]
        options += ["--log_samples", "--batch_size", 4, "--device", "cpu"]
        run(tmp_path, "lm_eval", "--model", model, "--model_args", arguments, *options)

        def read(pattern):
            return next((tmp_path / model).rglob(pattern)).read_text()

        results = json.loads(read("results*.json"))["results"]
        scores = {
            (task, name): value
            for task in TASKS
            for name, value in results[task].items()
            if isinstance(value, float)
        }
        replies = {
            task: [json.loads(line)["filtered_resps"] for line in read(f"samples_{task}*").splitlines()]
            for task in TASKS
        }
        logprobs = [float(logprob) for reply in replies["choices"] for logprob, _ in reply]
        return scores, logprobs, replies["answers"]

    theirs = evaluate("hf", f"pretrained={SMOLLM},dtype=float32")
    ours = evaluate("local-completions", f"model={SMOLLM},base_url={exact.server.url}/v1/completions")
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3)
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3) and len(ours[1]) == 3 * len(FACTS)
    assert ours[2] == theirs[2]


def test_guidellm_measures_every_request(exact, tmp_path):
    run(
        tmp_path,
        *(
            "guidellm",
            "run",
            "--backend",
            f"kind=openai_http,target={exact.server.url}",
            "--disable-progress",
        ),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=16"),
        *(
            "--data",
            "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
            "--output",
            "kind=json,path=out.json",
        ),
    )
    [benchmark] = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (16, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 16
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0


def test_prometheus_scrapes_twenty_times_a_second_under_load(exact, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "oarlock", "static_configs": [{"targets": [exact.server.url.removeprefix("http://")]}]}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "50ms"}, "scrape_configs": [job]})
    )

    def query(expression):
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.ConnectError:
            return None
        found = reply.json()["data"]["result"] if reply.is_success else []
        return float(found[0]["value"][1]) if found else None

    with subprocess.Popen(
        [
            "prometheus",
            f"--web.listen-address={address}",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
        ],
        cwd=tmp_path,
    ) as process:
        try:
            wait_for(lambda: query("up"), "the first scrape")
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(lambda _: exact.answer(stream=True, max_tokens=32, ignore_eos=True), range(64)))
            total = exact.metric("vllm:generation_tokens_total")
            wait_for(lambda: query("vllm:generation_tokens_total") == total, "the last tokens to be scraped")
            print("Share of scrapes within their 50 ms:", query("avg_over_time(up[5m])"))
            assert query("sum_over_time(up[5m])") >= 20
            assert query(f'max_over_time(vllm:num_requests_running{{model_name="{SMOLLM}"}}[5m])') > 1
            assert 0 < query("max_over_time(vllm:kv_cache_usage_perc[5m])") <= 1
            assert query("histogram_quantile(0.5, rate(vllm:inter_token_latency_seconds_bucket[5m]))") > 0
        finally:
            process.terminate()


def test_schemathesis_finds_no_server_error_in_10000_requests(api, tmp_path):
    """The model takes no images, so no URL that the fuzzer invents is ever fetched."""

    def count(status):
        families = text_string_to_metric_families(api.http.get("/metrics").text)
        samples = [
            sample for family in families if family.name == "http_requests" for sample in family.samples
        ]
        return sum(sample.value for sample in samples if sample.labels["status"] == status)

    (tmp_path / "hooks.py").write_text(FUZZING_HOOKS)
    command = ["schemathesis", "run", f"{api.server.url}/openapi.json", "--checks", "not_a_server_error"]
    command += ["--suppress-health-check", "all", "--request-timeout", 120]
    run(tmp_path, *command, "--phases", "coverage,fuzzing", "--seed", 0, "--max-examples", 10)
    command += ["--max-examples", 150, "--include-path-regex", "completions"]
    for seed in itertools.count(1):
        # Fuzzing for invalid bodies is slow, and the coverage phase lists them.
        phases = ["--phases", "coverage"] if seed % 2 else ["--phases", "fuzzing", "--mode", "positive"]
        run(tmp_path, *command, *phases, "--seed", seed, ROUND=str(seed), SCHEMATHESIS_HOOKS="hooks.py")
        if count("2xx") + count("4xx") >= 10_000:
            break
    print({status: count(status) for status in ("2xx", "4xx", "5xx")})
    assert count("5xx") == 0 and count("2xx") > 1000
