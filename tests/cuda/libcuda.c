/* A mock of the CUDA driver. It prints each block that it allocates and frees, for tests to compare with the trace. */
// flags: -Wl,-soname,libcuda.so.1,-Bsymbolic
#include "api.h"
#include "prologues.h"

struct CUctx_st { int device, retained; };
static struct CUctx_st primary[2] = {{0}, {1}}, created[16];
static __thread CUcontext current;
static int contexts;

/* Pointers, registrations, arrays and handles are told apart by their `kind`: a letter. */
static struct block { char kind; size_t address, size; int device, references; CUcontext context; const char *space; } blocks[4096];
static struct mapping { CUdeviceptr address; struct block *block; } mappings[16];
static size_t count, next_address = 0x10000000, held;

static CUresult add(char kind, size_t *address, size_t size, const char *space, int device, CUcontext context)
{
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (size > DEVICE_BYTES - held) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!*address) *address = next_address += 0x10000;
    blocks[count++] = (struct block){kind, *address, size, device, 1, context, space};
    held += size;
    dprintf(1, "alloc %#zx %s %d %zu\n", *address, space, device, size);
    return CUDA_SUCCESS;
}

static struct block *find(char kind, size_t address)
{
    for (struct block *block = blocks; block < blocks + count; block++)
        if (block->kind == kind && block->address == address && block->references) return block;
    return NULL;
}

static CUresult release(struct block *block)
{
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    if (!--block->references) held -= block->size, dprintf(1, "free %#zx\n", block->address);
    return CUDA_SUCCESS;
}

static CUresult in_context(char kind, void *result, size_t result_bytes, size_t size, const char *space)
{
    size_t address = 0;
    CUresult error = add(kind, &address, size, space, current ? current->device : 0, current);
    if (!error) memcpy(result, &address, result_bytes);
    return error;
}
#define LINEAR(result, size, space) in_context('p', result, sizeof *result, size, space)

/* Plain memory */

WITH_PROLOGUE(cuMemAlloc_v2, COMPARES_DATA, CUdeviceptr *p, size_t size) { return LINEAR(p, size, "device"); }
WITH_PROLOGUE(cuMemFree_v2, BRANCHES_SHORT, CUdeviceptr p) { return release(find('p', p)); }
WITH_PROLOGUE(cuMemAllocManaged, BRANCHES_FAR, CUdeviceptr *p, size_t size, unsigned flags) { return LINEAR(p, size, "managed"); }
WITH_PROLOGUE(cuMemHostAlloc, JUMPS_INDIRECTLY, void **p, size_t size, unsigned flags) { return LINEAR(p, size, "pinned"); }
CUresult cuMemAlloc(CUdeviceptr_v1 *p, unsigned size) { return LINEAR(p, size, "device"); }
CUresult cuMemFree(CUdeviceptr_v1 p) { return cuMemFree_v2(p); }
CUresult cuMemAllocHost_v2(void **p, size_t size) { return cuMemHostAlloc(p, size, 0); }
CUresult cuMemAllocHost(void **p, unsigned size) { return cuMemHostAlloc(p, size, 0); }
CUresult cuMemFreeHost(void *p) { return release(find('p', (size_t)p)); }
CUresult cuMemAllocPitch_v2(CUdeviceptr *p, size_t *pitch, size_t width, size_t height, unsigned element)
{
    return cuMemAlloc_v2(p, (*pitch = (width + 511) & ~511ul) * height);
}
CUresult cuMemAllocPitch(CUdeviceptr_v1 *p, unsigned *pitch, unsigned width, unsigned height, unsigned element)
{
    return cuMemAlloc(p, (*pitch = (width + 511) & ~511u) * height);
}
CUresult cuMemHostRegister_v2(void *p, size_t size, unsigned flags)
{
    return add('r', &(size_t){(size_t)p}, size, "pinned", current->device, current);
}
CUresult cuMemHostRegister(void *p, size_t size, unsigned flags) { return cuMemHostRegister_v2(p, size, flags & 1); }
CUresult cuMemHostUnregister(void *p) { return release(find('r', (size_t)p)); }

/* Streams and pools */

/* A device of -1 is none. */
static struct CUmemPoolHandle_st { const char *space; int device; } pools[16];
static int pool_count;

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    const int is_on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    *pool = &pools[pool_count++];
    (*pool)->space = properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ? "managed" : is_on_device ? "device" : "pinned";
    (*pool)->device = is_on_device ? properties->location.id : -1;
    return CUDA_SUCCESS;
}
#if CUDA_VERSION >= 13000
CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type)
{
    return cuMemPoolCreate(pool, &(CUmemPoolProps){type, .location = *location});
}
#endif

static CUresult ordered(CUdeviceptr *p, size_t size, const char *space, int device, CUstream stream)
{
    size_t address = stream == CAPTURED_STREAM ? 0xdead0000 : 0;
    CUresult error = address ? CUDA_SUCCESS : add('p', &address, size, space, device, NULL);
    *p = address;
    return error;
}
static CUresult from_pool(CUdeviceptr *p, size_t size, CUmemoryPool pool, CUstream stream)
{
    if (pool == POOL) return ordered(p, size, "device", 1, stream);
    if (pool == UNSEEN_HOST_POOL) return ordered(p, size, "pinned", -1, stream);
    return ordered(p, size, pool->space, pool->device, stream);
}
#define ORDERED(suffix) \
    CUresult cuMemAllocAsync##suffix(CUdeviceptr *p, size_t size, CUstream stream) { return ordered(p, size, "device", current->device, stream); } \
    CUresult cuMemAllocFromPoolAsync##suffix(CUdeviceptr *p, size_t size, CUmemoryPool pool, CUstream stream) \
    { return from_pool(p, size, pool, stream); } \
    CUresult cuMemFreeAsync##suffix(CUdeviceptr p, CUstream stream) { return stream == CAPTURED_STREAM ? CUDA_SUCCESS : cuMemFree_v2(p); } \
    CUresult cuStreamIsCapturing##suffix(CUstream stream, CUstreamCaptureStatus *status) { return *status = stream == CAPTURED_STREAM, CUDA_SUCCESS; }
ORDERED()
ORDERED(_ptsz)
CUresult cuMemPoolImportPointer(CUdeviceptr *p, CUmemoryPool pool, CUmemPoolPtrExportData *data)
{
    return ordered(p, data->reserved[63] * 1000, "imported", pool == POOL, NULL);
}

/* Virtual memory */

WITH_PROLOGUE(cuMemCreate, MAKES_ROOM, CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long flags)
{
    /* So it is on a machine without an IMEX channel. */
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    *handle = 0;
    return add('h', (size_t *)handle, size, "device", properties->location.id, NULL);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return release(find('h', handle)); }
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct mapping *mapping = mappings;
    while (mapping->block) mapping++;
    *mapping = (struct mapping){address, find('h', handle)};
    return mapping->block ? (mapping->block->references++, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    for (struct mapping *mapping = mappings; mapping < mappings + 16; mapping++)
        if (mapping->block && mapping->address - address < size) release(mapping->block), mapping->block = NULL;
    return CUDA_SUCCESS;
}
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    for (struct mapping *mapping = mappings; mapping < mappings + 16; mapping++)
        if (mapping->block && mapping->address == (size_t)address)
            return *handle = mapping->block->address, mapping->block->references++, CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

/* Other processes' memory. A handle's first byte gives its address, and its last its size. */

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *p, CUipcMemHandle handle, unsigned flags)
{
    size_t address = *p = 0x70000000 + handle.reserved[0] * 0x10000;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (find('p', address)) return find('p', address)->references++, CUDA_SUCCESS;
    return add('p', &address, handle.reserved[63] * 1000, "imported", current->device, current);
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *p, CUipcMemHandle handle, unsigned flags) { return cuIpcOpenMemHandle_v2(p, handle, flags); }
CUresult cuIpcCloseMemHandle(CUdeviceptr p) { return release(find('p', p)); }

/* Arrays */

static CUresult array(void *result, size_t width, size_t height, size_t depth, CUarray_format format, size_t channels, int levels)
{
    size_t elements = 0, bytes = format == CU_AD_FORMAT_FLOAT ? 4 : format == CU_AD_FORMAT_HALF ? 2 : 1;
    for (; levels--; width /= 2, height /= 2, depth /= 2) elements += (width ?: 1) * (height ?: 1) * (depth ?: 1);
    return in_context('a', result, 8, elements * bytes * channels, "device");
}
#define FLAT(a, d) array(a, d->Width, d->Height, 0, d->Format, d->NumChannels, 1)
#define DEEP(a, d, levels) array(a, d->Width, d->Height, d->Depth, d->Format, d->NumChannels, levels)
CUresult cuArrayCreate_v2(CUarray *a, const CUDA_ARRAY_DESCRIPTOR *d) { return FLAT(a, d); }
CUresult cuArrayCreate(CUarray *a, const CUDA_ARRAY_DESCRIPTOR_v1 *d) { return FLAT(a, d); }
CUresult cuArray3DCreate_v2(CUarray *a, const CUDA_ARRAY3D_DESCRIPTOR *d) { return DEEP(a, d, 1); }
CUresult cuArray3DCreate(CUarray *a, const CUDA_ARRAY3D_DESCRIPTOR_v1 *d) { return DEEP(a, d, 1); }
CUresult cuMipmappedArrayCreate(CUmipmappedArray *a, const CUDA_ARRAY3D_DESCRIPTOR *d, unsigned levels) { return DEEP(a, d, levels); }
CUresult cuArrayDestroy(CUarray a) { return release(find('a', (size_t)a)); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray a) { return cuArrayDestroy((CUarray)a); }

/* Contexts */

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    *(*context = current = &created[contexts++]) = (struct CUctx_st){device};
    return CUDA_SUCCESS;
}
CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device) { return cuCtxCreate_v2(context, 0, device); }
CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *p, int n, unsigned flags, CUdevice device) { return cuCtxCreate_v2(context, 0, device); }
CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *p, unsigned flags, CUdevice device) { return cuCtxCreate_v2(context, 0, device); }
static CUresult empty(CUcontext context)
{
    for (struct block *block = blocks; block < blocks + count; block++)
        while (block->context == context && block->references) release(block);
    return CUDA_SUCCESS;
}
CUresult cuCtxDestroy_v2(CUcontext context) { return context ? empty(context) : CUDA_ERROR_INVALID_VALUE; }
CUresult cuCtxDestroy(CUcontext context) { return cuCtxDestroy_v2(context); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return (*context = &primary[device])->retained++, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    if (!primary[device].retained) return CUDA_ERROR_INVALID_CONTEXT;
    return --primary[device].retained ? CUDA_SUCCESS : empty(&primary[device]);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device & 1); }
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) { return empty(&primary[device]); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device & 1); }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

/* Queries */

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return current ? (*device = current->device, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *active = primary[device].retained > 0, CUDA_SUCCESS; }
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr p)
{
    const struct block *block = find('p', p);
    switch (block ? attribute : 0) {
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)data = block->device, CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return *(int *)data = !strcmp(block->space, "managed"), CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return *(int *)data = strcmp(block->space, "pinned") ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr p)
{
    return find('p', p) ? (*base = p, *size = find('p', p)->size, CUDA_SUCCESS) : CUDA_ERROR_NOT_FOUND;
}
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
    const char *suffixes[] = {"_ptsz", "_v4", "_v2", ""};
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char full[128];
    *function = NULL;
    for (int i = !(flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM); i < 4 && !*function; i++)
        snprintf(full, sizeof full, "%s%s", name, suffixes[i]), *function = dlsym(self, full);
    dlclose(self);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
