/* A stand-in for AMD's HIP runtime, with two devices. It prints each block that it allocates and frees, as libcuda.c does. */
// flags: -Wl,-Bsymbolic
#include "hip.h"

/* Pointers, registrations, arrays and handles are told apart by their `kind`: a letter. */
static struct block { char kind; size_t address, size; int device, references, is_ordered; } blocks[256];
static struct block *mapped;
static struct ihipMemPoolHandle_t { int device; } pools[8] = {{0}, {1}};
static size_t count, next_address = 0x10000000, pool_count = 2;
static __thread int current;
static __thread hipError_t last_error;

/* Before version 7, every function sets the last error, also when it succeeds. */
static hipError_t done(hipError_t error) { return last_error = error; }
hipError_t hipGetLastError(void) { hipError_t error = last_error; return done(hipSuccess), error; }

static struct block *find(char kind, const void *address)
{
    for (struct block *block = blocks; block < blocks + count; block++)
        if (block->kind == kind && block->address == (size_t)address && block->references) return block;
    return NULL;
}

static hipError_t add(char kind, void *result, size_t size, const char *space, int device, int is_ordered)
{
    size_t *address = result;
    if (size > DEVICE_BYTES) return done(hipErrorOutOfMemory);
    if (kind != 'r') *address = size ? next_address += 0x10000 : 0;
    if (!size) return done(hipSuccess);
    blocks[count++] = (struct block){kind, *address, size, device, 1, is_ordered};
    dprintf(1, "alloc %#zx %s %d %zu\n", *address, space, device, size);
    return done(hipSuccess);
}

static hipError_t release(struct block *block)
{
    if (block && !--block->references) dprintf(1, "free %#zx\n", block->address);
    return done(block ? hipSuccess : hipErrorInvalidValue);
}

/* Plain memory */

hipError_t hipMalloc(void **p, size_t size) { return add('p', p, size, "device", current, 0); }
hipError_t hipExtMallocWithFlags(void **p, size_t size, unsigned flags) { return flags > 3 ? done(hipErrorInvalidValue) : hipMalloc(p, size); }
hipError_t hipMallocPitch(void **p, size_t *pitch, size_t width, size_t height) { return hipMalloc(p, (*pitch = (width + 255) & ~255ul) * height); }
hipError_t hipMemAllocPitch(void **p, size_t *pitch, size_t width, size_t height, unsigned element) { return hipMallocPitch(p, pitch, width, height); }
hipError_t hipMalloc3D(hipPitchedPtr *p, hipExtent e) { return hipMallocPitch(&p->ptr, &p->pitch, e.width, e.height * e.depth); }
hipError_t hipMallocManaged(void **p, size_t size, unsigned flags) { return add('p', p, size, "managed", current, 0); }
hipError_t hipFree(void *p) { return p ? release(find('p', p)) : done(hipSuccess); }
hipError_t hipHostMalloc(void **p, size_t size, unsigned flags) { return add('p', p, size, "pinned", current, 0); }
hipError_t hipHostAlloc(void **p, size_t size, unsigned flags) { return hipHostMalloc(p, size, flags); }
hipError_t hipMallocHost(void **p, size_t size) { return hipHostMalloc(p, size, 0); }
hipError_t hipMemAllocHost(void **p, size_t size) { return hipHostMalloc(p, size, 0); }
hipError_t hipHostFree(void *p) { return hipFree(p); }
hipError_t hipFreeHost(void *p) { return hipFree(p); }
hipError_t hipHostRegister(void *p, size_t size, unsigned flags) { return add('r', &p, size, "pinned", current, 0); }
hipError_t hipHostUnregister(void *p) { return release(find('r', p)); }

/* Streams and pools */

hipError_t hipMallocFromPoolAsync(void **p, size_t size, hipMemPool_t pool, hipStream_t stream)
{
    return stream == CAPTURED_STREAM ? (*p = (void *)0xdead0000, done(hipSuccess)) : add('p', p, size, "device", pool->device, 1);
}
hipError_t hipMallocAsync(void **p, size_t size, hipStream_t stream)
{
    return hipMallocFromPoolAsync(p, size, &pools[stream == STREAM_OF_DEVICE_1 ? 1 : current], stream);
}
hipError_t hipFreeAsync(void *p, hipStream_t stream) { return stream == CAPTURED_STREAM ? done(hipSuccess) : hipFree(p); }
hipError_t hipMemPoolCreate(hipMemPool_t *pool, const hipMemPoolProps *properties)
{
    return (*pool = &pools[pool_count++])->device = properties->location.id, done(hipSuccess);
}
hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t *pool, int device) { return *pool = &pools[device], done(hipSuccess); }
hipError_t hipDeviceGetMemPool(hipMemPool_t *pool, int device) { return hipDeviceGetDefaultMemPool(pool, device); }

/* Virtual memory, with one mapping at a time */

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size, const hipMemAllocationProp *properties, unsigned long long flags)
{
    return properties->requestedHandleType ? done(hipErrorNotSupported) : add('h', handle, size, "device", properties->location.id, 1);
}
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) { return release(find('h', handle)); }
hipError_t hipMemMap(void *p, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle, unsigned long long flags)
{
    return (mapped = find('h', handle))->references++, done(hipSuccess);
}
hipError_t hipMemUnmap(void *p, size_t size) { return release(mapped); }
hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *handle, void *p)
{
    return *handle = (void *)mapped->address, mapped->references++, done(hipSuccess);
}

/* Other processes' memory. A handle's last byte gives its size. */

hipError_t hipIpcOpenMemHandle(void **p, hipIpcMemHandle_t handle, unsigned flags) { return add('p', p, handle.reserved[63] * 1000, "imported", current, 0); }
hipError_t hipIpcCloseMemHandle(void *p) { return hipFree(p); }
hipError_t hipMemPoolImportPointer(void **p, hipMemPool_t pool, hipMemPoolPtrExportData *data) { return add('p', p, data->reserved[63] * 1000, "imported", current, 1); }

/* Arrays, whose channels are all floats */

static hipError_t array(void *result, size_t width, size_t height, size_t depth, size_t channels, int levels)
{
    size_t elements = 0;
    for (; levels--; width /= 2, height /= 2, depth /= 2) elements += (width ?: 1) * (height ?: 1) * (depth ?: 1);
    return add('a', result, elements * 4 * channels, "device", current, 0);
}
#define CHANNELS(c) (c->x + c->y + c->z + c->w) / 32
hipError_t hipArrayCreate(hipArray_t *a, const HIP_ARRAY_DESCRIPTOR *d) { return array(a, d->Width, d->Height, 0, d->NumChannels, 1); }
hipError_t hipArray3DCreate(hipArray_t *a, const HIP_ARRAY3D_DESCRIPTOR *d) { return array(a, d->Width, d->Height, d->Depth, d->NumChannels, 1); }
hipError_t hipMipmappedArrayCreate(hipMipmappedArray_t *a, HIP_ARRAY3D_DESCRIPTOR *d, unsigned levels) { return array(a, d->Width, d->Height, d->Depth, d->NumChannels, levels); }
hipError_t hipMallocArray(hipArray_t *a, const hipChannelFormatDesc *c, size_t width, size_t height, unsigned flags) { return array(a, width, height, 0, CHANNELS(c), 1); }
hipError_t hipMalloc3DArray(hipArray_t *a, const hipChannelFormatDesc *c, hipExtent e, unsigned flags) { return array(a, e.width, e.height, e.depth, CHANNELS(c), 1); }
hipError_t hipMallocMipmappedArray(hipMipmappedArray_t *a, const hipChannelFormatDesc *c, hipExtent e, unsigned levels, unsigned flags)
{
    return array(a, e.width, e.height, e.depth, CHANNELS(c), levels);
}
hipError_t hipArrayDestroy(hipArray_t a) { return release(find('a', a)); }
hipError_t hipFreeArray(hipArray_t a) { return hipArrayDestroy(a); }
hipError_t hipMipmappedArrayDestroy(hipMipmappedArray_t a) { return hipArrayDestroy((hipArray_t)a); }
hipError_t hipFreeMipmappedArray(hipMipmappedArray_t a) { return hipArrayDestroy((hipArray_t)a); }

/* Devices and queries */

hipError_t hipDeviceReset(void)
{
    for (struct block *block = blocks; block < blocks + count; block++)
        if (block->device == current && block->references && !block->is_ordered) release(block);
    return done(hipSuccess);
}
hipError_t hipSetDevice(int device) { return current = device, done(hipSuccess); }
hipError_t hipGetDevice(int *device) { return *device = current, done(hipSuccess); }
hipError_t hipStreamGetDevice(hipStream_t stream, hipDevice_t *device) { return *device = stream == STREAM_OF_DEVICE_1 ? 1 : current, done(hipSuccess); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) { return *status = stream == CAPTURED_STREAM, done(hipSuccess); }
hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t p)
{
    return find('p', p) ? (*base = p, *size = find('p', p)->size, done(hipSuccess)) : done(hipErrorNotFound);
}
