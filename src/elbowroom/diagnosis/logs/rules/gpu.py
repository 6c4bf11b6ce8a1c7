"""The memory of GPUs and other accelerators."""

from elbowroom.diagnosis.logs.phrases import Phrase
from elbowroom.diagnosis.logs.rules.model import Context, Rule

_GROW = "Let TensorFlow take memory as it goes (TF_FORCE_GPU_ALLOW_GROWTH=true)."
# From some 70 TB on, a size is a pointer or a negative number rather than a shape.
_CORRUPT_SIZE = Phrase(
    r"to allocate (?:more than 1eb|(?:[7-9]\d{4}|\d{6,24})(?:\.\d+)? ?gib|\d{3,9}(?:\.\d+)? ?tib|[\d.]{1,24} ?[pe]ib"
    r"|\d{15,24} bytes)",
    anchor="to allocate",
)

RULES = [
    # torch prints this after every failed try, and then frees its cache and tries again.
    Rule("gpu-memory", "warning", "memory {allocation|mapping} failed with OOM on device"),
    Rule(
        "gpu-memory",
        "proof",
        """
        {CUDA|HIP|XPU|NPU|MLU|MUSA} out of memory. Tried to allocate
        torch.{cuda.|}OutOfMemoryError: {CUDA|HIP|XPU|Allocation on device}
        OOM when allocating tensor * by allocator GPU_#
        Ran out of memory in memory space hbm
        Out of memory error on GPU
        cupy.cuda.memory.OutOfMemoryError
        """,
    ),
    Rule(
        "gpu-memory",
        "sign",
        """
        MPS backend out of memory
        kIOGPUCommandBufferCallbackErrorOutOfMemory
        [metal::malloc] {Attempting to allocate|Resource limit}
        Invalid buffer size: # {GB|GiB}
        allocate * {greater|larger} than the maximum allowed buffer size
        {metal|mps} * larger than {the|} {buffer maximum|maximum allowed buffer size}
        """,
        also=("memory",),
    ),
    Rule(
        "gpu-memory",
        "sign",
        """
        No available memory for the cache blocks
        larger than the maximum number of tokens that can be stored in KV cache
        larger than the available KV cache memory
        Not enough memory. Please try to increase --mem-fraction-static
        """,
        says="The model leaves too little of the GPU's memory for its KV cache.",
        fixes=("Lower max_model_len, or raise gpu_memory_utilization (in SGLang, --mem-fraction-static).",),
    ),
    Rule(
        "gpu-memory",
        "sign",
        "is less than desired GPU memory utilization",
        says="Less of the GPU's memory was free at the start than the server asks for.",
        fixes=("Lower gpu_memory_utilization to what is free, or end the other process on the GPU.",),
    ),
    # TensorFlow and XLA end the warning in these ways when the allocation was one that had to succeed.
    Rule("gpu-memory", "symptom", "Allocator (GPU_#_bfc) ran out of memory * {requested by op|allocation summary}"),
    Rule("gpu-memory", "warning", "Allocator (GPU_#_bfc) ran out of memory"),
    Rule(
        "gpu-memory",
        "sign",
        "failed to allocate * from device: CUDA_ERROR_OUT_OF_MEMORY",
        tag="some-grab",
        fixes=(_GROW,),
    ),
    Rule(
        "gpu-memory",
        "sign",
        """
        {CUDA|HIP|XPU|NPU|GPU|CUDA error:|HIP error:|CUDA driver error:|cudaMalloc failed:|device} out of memory
        {CUDA|THCudaCheck|cudaMalloc|hipMalloc|cudaSuccess} * out of memory
        Cuda failure {2|} 'out of memory'
        torch.{cuda.|}OutOfMemoryError
        {CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory|CUDA OOM|GPU OOM}
        {ErrorOutOfDeviceMemory|OUT_OF_DEVICE_MEMORY|CL_MEM_OBJECT_ALLOCATION_FAILURE|rmm::out_of_memory}
        RMM failure * {pool size exceeded|limit}
        {out of|not enough|insufficient} {free|} {GPU|device|video|CUDA} memory
        {out of|not enough|insufficient} VRAM
        GPU {is|ran} out of memory
        {cudaMalloc|cuMemAlloc|hipMalloc|vkAllocateMemory}{()|} {failed|error}
        {DEVICE_ALLOCATION_FAILED|显存溢出|out of GPU and}
        Failed to CUDA calloc
        HSA_STATUS_ERROR_OUT_OF_RESOURCES * Available Free mem
        Ran out of memory in memory space
        {failed|unable} to allocate {CUDA0|CUDA|GPU|device} {buffer|memory}
        No executable batch size found
        Attempting to {allocate|reserve} * That was not possible
        {Allocation|Used} * {of|exceeds} hbm
        Dst tensor is not initialized
        {GPU|CUDA|device|video} memory * could not be allocated
        {GPU memory|VRAM|device memory} {is|was|} {exhausted|insufficient|not enough|full}
        {don't|doesn't|do not|does not} have enough {free|} {GPU memory|GPU RAM|VRAM}
        {not enough GPU video memory|显存不足|CUDA malloc failed|Allocation on device}
        """,
        tag="cuda",
    ),
    Rule(
        "gpu-memory",
        "sign",
        """
        OOM when allocating tensor
        {RESOURCE_EXHAUSTED|Resource exhausted}: {Out of memory|Failed to allocate|Error allocating device buffer}
        Out of memory while trying to allocate
        ResourceExhaustedError * failed to allocate memory
        BFCArena * Failed to allocate memory
        """,
        tag="any-device",
        also=("memory",),
    ),
    Rule(
        "gpu-memory",
        "symptom",
        "{CUBLAS|CUDNN|CUSPARSE|CUSOLVER|CURAND|HIPBLAS|HIPSPARSE}_STATUS_{ALLOC|ALLOCATION}_FAILED",
        "{CUFFT_ALLOC_FAILED|HIPFFT_ALLOC_FAILED|miopenStatusAllocFailed|rocblas_status_memory_error}",
        "HSA_STATUS_ERROR_OUT_OF_RESOURCES\nNvMapMemAllocInternalTagged * error 12",
        "command buffer # failed with status 5",
        tag="gpu-library",
        says="A GPU library could not get its working memory, so the GPU is probably full.",
    ),
    Rule(
        "gpu-memory",
        "symptom",
        "bfc_allocator.cc * {Chunk at|InUse at|Total Chunks|Sum Total of in-use chunks}",
        "MaxInUse: # NumAllocs: #",
        says="TensorFlow's allocator listed its chunks, which it does when an allocation has failed.",
        also=("memory",),
    ),
    Rule(
        "gpu-memory",
        "symptom",
        """
        {had weights offloaded to the disk|trying to offload the whole model to the disk}
        {submodule will be offloaded to disk|We need an `offload_dir` to dispatch}
        modules are dispatched on the CPU or the disk
        """,
        says="The model does not fit the GPU, so `device_map` tried to leave part of it in host RAM or on disk.",
        also=("memory",),
        fixes=("Load the model in half precision or quantised, or give an offload_folder.",),
    ),
    Rule(
        "gpu-memory",
        "guess",
        """
        Unable to find a valid cuDNN algorithm
        {Failed to get convolution algorithm|No algorithm worked}
        Blas {GEMM|SGEMM|xGEMM|xGEMMBatched} launch failed
        cuDNN isn't found * algo
        {Could not|failed to} create {cudnn|cublas} handle
        Create {cudnn|cublas} handle failed
        when calling `{cublas|cusolverDn|cusparse|hipblas}Create
        CUDNN_STATUS_NOT_INITIALIZED
        NVML_SUCCESS == r INTERNAL ASSERT FAILED
        {CL|PI_ERROR|UR_RESULT_ERROR}_OUT_OF_RESOURCES
        """,
        tag="gpu-library",
        says="A GPU library failed in a way that a full GPU often causes, and so do mismatched versions.",
        tell="nvidia-smi",
    ),
    # TensorFlow's name for several shortages; the line that says which may have been left out.
    Rule("gpu-memory", "guess", "ResourceExhaustedError: Graph execution error", also=("memory",)),
]

CONTEXTS = [
    Context(
        "gpu-memory",
        "line",
        _CORRUPT_SIZE,
        cause="none",
        says="The job asked the GPU for an impossible amount, which points to a corrupt size and not to a full GPU.",
        fixes=(
            "Check the shapes that reach the failing line; CUDA_LAUNCH_BLOCKING=1 shows an earlier error, if any.",
            "With several ranks, check that all make the same collective calls in the same order.",
        ),
    ),
    Context("cuda some-memory", "log", _CORRUPT_SIZE, cause="none"),
    Context(
        "gpu-library",
        "log",
        "{device-side assert triggered|srcSelectDimSize|thread: [#] Assertion|Assertion `t >= 0}",
        "{Could not load dynamic library 'libcudnn|Loaded runtime CuDNN library}",
        "{driver version is insufficient|no kernel image is available|is not compatible with the current PyTorch}",
        cause="none",
    ),
    Context(
        "any-device",
        "traceback",
        "{allocator cpu|allocator mklcpu|allocator gpu_host_bfc|TFRT_CPU|falling back to cpu}",
        cause="memory",
        strength="sign",
    ),
    Context("any-device", "line", "to serialize message", cause="memory", also=("file-size",)),
    Context("any-device", "line", "Out of memory allocating # bytes", cause="memory", also=("gpu-memory",)),
    Context(
        "cuda",
        "call",
        "{pin_memory|cudaHostAlloc|cudaMallocHost|cudaHostRegister|CachingHostAllocator|pinned}",
        cause="memory",
        strength="sign",
        says="CUDA could not pin more host RAM, so it is probably not the GPU that is full.",
        also=("gpu-memory", "locked-memory"),
        fixes=("Turn pin_memory off, in the DataLoader or the offload settings.",),
    ),
    Context(
        "some-memory some-allocation",
        "line",
        "{host|CPU|system|physical|pinned} {memory|RAM|buffer}",
        cause="memory",
    ),
    Context(
        "allocation enomem",
        "line",
        "{on|on the|from|from the} {GPU|CUDA|NPU|TPU}\n{DeviceMemory|cuMemAlloc|pycuda|NPU|CUDA error}",
        "{cudaMalloc|on device 'cuda|on cuda|on the accelerator|memory for requested buffer of size}",
        cause="gpu-memory",
        strength="sign",
        also=("memory",),
    ),
    # Where the message does not say whose memory it was, the library that failed does.
    Context(
        "allocation",
        "call",
        "{cupy/cuda/|cupy.cuda.memory|rmm/|numba/cuda/|pycuda/|thrust::system}",
        cause="gpu-memory",
        strength="sign",
        also=("memory",),
    ),
    Context(
        "some-memory some-allocation",
        "call",
        """
        {cuda|gpu|vram|cupy|cudnn|cublas|cufft|cusolver|cusparse|cutlass|tensorrt|trt|nccl|rmm|cudf|cuml|nvjpeg|optix}
        {hip|rocm|miopen|rocblas|hipblas|rccl|hsa|amdgpu|metal|mps|mlx|sycl|xpu|level zero|directml|dml|d3d12|dxgi}
        {vulkan|opencl|opengl|wgpu|webgpu|npu|ascend|tpu|hbm|hpu|habana|devmem|neuron|accelerator|device}
        {KV cache|BFCArena|bfc_arena.cc|prefill|exllama|exllamav2|sglang|compute buffers|compute pp buffers}
        """,
        cause="gpu-memory",
        also=("memory",),
    ),
    Context("some-memory", "traceback", "CUDA kernel errors might be\n{torch/nn/|torch/autograd/}", cause="gpu-memory"),
    # What the job was doing says what to make smaller.
    Context(
        "gpu-memory",
        "log",
        "{ggml_backend|ggml_gallocr|ggml_cuda|ggml_vulkan|ggml_metal|llama_model_load|llama_kv_cache|llama runner}",
        fixes=("Put fewer layers on the GPU (-ngl), shorten the context (-c), or use a smaller quantisation.",),
    ),
    Context(
        "gpu-memory",
        "traceback",
        "{vllm/|sglang/|warming up sampler|prefill}",
        fixes=("Lower gpu_memory_utilization, max_model_len or max_num_seqs, or spread the model over more GPUs.",),
    ),
    Context(
        "gpu-memory",
        "traceback",
        "{default_restore_location|_cuda_deserialize}",
        during="while a checkpoint was being loaded",
        fixes=("Load it with torch.load(path, map_location='cpu'); otherwise every rank puts a copy on one GPU.",),
    ),
    Context(
        "gpu-memory",
        "traceback",
        "in {from_pretrained|_load_pretrained_model|set_module_tensor_to_device}\nmodule.py * in _apply",
        during="while the model was being loaded",
        fixes=("Load the model in half precision or quantised, or spread it with device_map='auto'.",),
    ),
    Context(
        "gpu-memory",
        "traceback",
        "in {nested_concat|torch_pad_and_concatenate}",
        during="while predictions were being gathered",
        fixes=("Set eval_accumulation_steps, or shrink the logits with preprocess_logits_for_metrics.",),
    ),
    Context(
        "gpu-memory",
        "traceback",
        "generation{/|_}utils.py * in generate",
        during="while text was being generated",
        fixes=("Generate fewer sequences at once, or shorten the prompts or max_new_tokens.",),
    ),
    Context(
        "gpu-memory",
        "call",
        "in _init_group\nstate[ * exp_avg",
        during="while the optimizer was making its state, at the first step",
        fixes=("Use an optimizer with less state (8-bit Adam, Adafactor), train fewer weights (LoRA), or shard them.",),
    ),
    Context(
        "gpu-memory",
        "line",
        "{get convolution algorithm|No algorithm worked}",
        "Blas * launch failed\n{Could not|failed to} create {cudnn|cublas} handle",
        fixes=(_GROW,),
    ),
]
