"""Vectors in half precision, split over GPUs."""

import faiss
import numpy as np
import torch

from deepcontrol_core.errors import UserError
from retrieval_service.rankers.hardware import GB, Hardware, vector_bytes
from retrieval_service.rankers.nearest import Nearest
from retrieval_service.rankers.torch_search import TorchSearch

WORKSPACE = 2 * GB  # on each GPU, beside its vectors
MAX_SELECTED = 2048  # FAISS's limit on a GPU, for results and for probed lists


def has_faiss_gpu() -> bool:
    return hasattr(faiss, "StandardGpuResources")


def shard(index: faiss.Index, gpus: int) -> faiss.Index:
    options = faiss.GpuMultipleClonerOptions()  # type: ignore[attr-defined]
    options.shard = options.useFloat16 = True
    options.use_cuvs = False  # the default of builds that have it, whose cloner may refuse our kinds
    try:
        return faiss.index_cpu_to_gpus_list(index, co=options, gpus=list(range(gpus)))
    except RuntimeError as error:
        raise UserError(
            f"FAISS cannot put the index on {gpus} GPUs ({str(error)[-200:].strip()}). "
            "Give more `--gpus`, or none."
        ) from error


def exact(vectors: np.ndarray, hardware: Hardware) -> Nearest:
    total = vector_bytes("gpu", *vectors.shape)
    free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in range(hardware.gpus))
    if total / hardware.gpus + WORKSPACE > free:
        raise UserError(
            f"The vectors need {total / GB:.3g} GB over {hardware.gpus} GPUs, and {WORKSPACE / GB:g} GB more "
            f"on each; one has only {free / GB:.3g} GB free. Give more `--gpus`, or index with "
            f"`--vector-index compressed` ({vector_bytes('compressed', *vectors.shape) / GB:.3g} GB)."
        )
    if hardware.gpu_search == "torch" or not has_faiss_gpu():
        return TorchSearch(vectors, [f"cuda:{gpu}" for gpu in range(hardware.gpus)])
    index = shard(faiss.IndexFlatIP(vectors.shape[1]), hardware.gpus)
    index.add(vectors)  # in one call, so that each GPU allocates once; FAISS copies it over in pages
    return index.search
