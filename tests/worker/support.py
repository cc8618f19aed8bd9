"""Runs jobs on a loaded model in this process, through the text layer."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from shared.chunks import merge
from shared.errors import RequestError
from shared.jobs import GenerateJob, Sampling
from shared.settings import WorkerSettings
from worker.loading.load import load_model
from worker.tasks import task_of


def load(source, report=lambda _: None, **settings):
    values = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048, "max_model_len": 512, "threads": 1}
    return load_model(str(source), WorkerSettings(**values | settings), report)


def job_of(**fields):
    defaults = {"seed": 0, "max_tokens": 12, "sampling": Sampling(temperature=0), "ignore_eos": True}
    return GenerateJob(model="m", dialect="test", created=0, **defaults | fields)


def admitted(job, model, committed=()):
    task = task_of(job, model)
    task.admit(list(committed))
    return task


def prompt_of(model, job):
    return admitted(job, model).choices[0].prompt


def run_jobs(model, *jobs, committed=()):
    """All together. Gives each job's first choice, whole."""
    tasks = [admitted(job, model, committed) for job in jobs]
    deltas = {choice: [] for task in tasks for choice in task.choices}
    for request in (request for task in tasks for request in task.requests()):
        model.engine.add(request)
    while any(task.num_unfinished for task in tasks):
        for output in model.engine.step():
            if output.error:
                model.engine.abort(output.id)
                raise RequestError.of(output.error)
            deltas[output.id].append(output.id.advance(output))
            if output.id.finish_reason:
                model.engine.abort(output.id)
    return [merge(deltas[task.choices[0]])[0] for task in tasks]


def assert_same_reply(delta, reference, inputs, tolerance=2e-3):
    """The reply has the tokens of transformers' `generate`, with the same log-probabilities."""
    reference.generation_config.eos_token_id = None
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = reference.generate(**inputs, max_new_tokens=len(delta.ids), **options)
    assert delta.ids == result.sequences[0, -len(delta.ids) :].tolist()
    expected = torch.cat(result.logits).log_softmax(-1).amax(-1)
    assert (torch.tensor([score.token.logprob for score in delta.scores]) - expected).abs().max() < tolerance


def noise(width, height, seed=0, channels=3):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


def about(*parts):
    """A user's message as a job holds it. None stands for an image."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": "user", "content": content}
