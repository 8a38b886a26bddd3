"""Pretrained networks. Errors are relative L1 distances from a run with many more nodes."""

import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from skimage import data, transform
from transformers import AutoModelForImageClassification, pipeline

import unifiedig as uig
from benchmarks.harness import ResultRow, Timing, measure

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def measure_once(explain, rows):
    """Time one call after a warm-up on the first row, since these calls are too slow to repeat."""
    explain(rows[:1])
    start = time.process_time()
    result = explain(rows)
    return Timing(time.process_time() - start, result)


def compute_error(values, reference):
    return np.mean(
        [np.abs(row - expected).sum() / np.abs(expected).sum() for row, expected in zip(values, reference, strict=True)]
    )


def read_memory_megabytes(field):
    """Read `field` of /proc/self/status in MB. `getrusage` starts a new process at its parent's peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_resnet(method_name):
    """Return the timing and the peak memory in MB beyond the loaded model. Run in a separate process."""
    torch.set_num_threads(1)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = [data.chelsea(), data.coffee(), data.astronaut(), data.rocket()]
    pixels = (np.array([transform.resize(photo, (112, 112)) for photo in photos]) - MEAN) / STD
    images = torch.tensor(pixels).float().permute(0, 3, 1, 2).contiguous()
    black = torch.tensor(-MEAN / STD).float()[:, None, None].expand(3, 112, 112)

    def compute_centered_logits(x):
        logits = model(x).logits
        return logits - logits.mean(1, keepdim=True)

    def run_captum(images):
        """Run Captum one sentence at a time, which avoids padding."""
        method = IntegratedGradients(compute_centered_logits)
        return [
            method.attribute(x, black[None], compute_centered_logits(x).argmax()).numpy()[0] for x in images.split(1)
        ]

    explainer = uig.Explainer(model, black, n_steps=300 if method_name == "truth" else None)
    if method_name == "truth":
        return explainer(images, target="predicted").values
    explain = run_captum if method_name == "Captum" else lambda images: explainer(images, target="predicted").values
    with torch.no_grad():
        model(images[:1])  # The weights are mapped from disk as they are first read.
    before = read_memory_megabytes("VmRSS")
    timing = measure(lambda: explain(images))
    return timing, read_memory_megabytes("VmHWM") - before


def benchmark_resnet():
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        (uig_result, uig_peak), (peer_result, peer_peak), reference = pool.map(
            measure_resnet, ["ours", "Captum", "truth"]
        )
    note = (
        f"error {compute_error(uig_result.result, reference):.1%}, "
        f"Captum's {compute_error(peer_result.result, reference):.1%}; "
        f"working memory {uig_peak:.0f} MB, Captum's {peer_peak:.0f} MB"
    )
    return ResultRow(
        "ResNet-50; 4 photos of 112 px, black baseline", uig_result.seconds, {"Captum": peer_result.seconds}, note
    )


def benchmark_distilbert():
    classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    model, tokenizer = classifier.model, classifier.tokenizer
    sentences = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    method = LayerIntegratedGradients(lambda ids: model(ids).logits.diff()[:, 0], model.get_input_embeddings())

    def run_captum(sentence):
        """One sentence at a time, which spares it the padding."""
        ids = tokenizer(sentence, return_tensors="pt")["input_ids"]
        baseline = ids.clone()
        baseline[:, 1:-1] = tokenizer.pad_token_id
        return method.attribute(ids, baseline).sum(-1)[0].detach().numpy()

    uig_result = measure_once(lambda rows: uig.Explainer(classifier, "[PAD]")(rows).values, sentences)
    peer_result = measure_once(lambda rows: list(map(run_captum, rows)), sentences)
    reference = uig.Explainer(classifier, "[PAD]", n_steps=150)(sentences).values
    uig_error = compute_error(uig_result.result, reference)
    note = f"error {uig_error:.1%}, Captum's {compute_error(peer_result.result, reference):.1%}"
    return ResultRow(
        "DistilBERT; 16 sentences of mixed length", uig_result.seconds, {"Captum": peer_result.seconds}, note
    )


def run_suite():
    torch.set_num_threads(1)
    yield benchmark_resnet()
    yield benchmark_distilbert()
