/* A Vulkan layer for tests. It shows a driver's one queue as two families of two queues, so that the validation layer
   above it checks what Lahar does between queues. Work still runs in the order of submission. */

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_layer.h>

#define NEXT(name) ((PFN_##name)next_device_function(device, #name))

typedef struct { void *loader_table; VkDevice device; uint32_t number; } Feigned;

static PFN_vkGetInstanceProcAddr next_instance_function;
static PFN_vkGetDeviceProcAddr next_device_function;
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
static Feigned queues[1 << 16];

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *a, VkInstance *out) {
    VkLayerInstanceCreateInfo *link = (void *)info->pNext;
    while (link->sType != VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO || link->function != VK_LAYER_LINK_INFO)
        link = (void *)link->pNext;
    next_instance_function = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    return ((PFN_vkCreateInstance)next_instance_function(NULL, "vkCreateInstance"))(info, a, out);
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *a, VkDevice *out) {
    VkLayerDeviceCreateInfo *link = (void *)info->pNext;
    while (link->sType != VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO || link->function != VK_LAYER_LINK_INFO)
        link = (void *)link->pNext;
    next_device_function = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkDeviceQueueCreateInfo queue = info->pQueueCreateInfos[0];
    VkDeviceCreateInfo real = *info;
    queue.queueFamilyIndex = 0, queue.queueCount = 1, real.queueCreateInfoCount = 1, real.pQueueCreateInfos = &queue;
    return ((PFN_vkCreateDevice)next_instance_function(NULL, "vkCreateDevice"))(physical, &real, a, out);
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice physical, uint32_t *count,
                                                   VkQueueFamilyProperties *out) {
    for (uint32_t i = 0; out && i < *count && i < 2; i++)
        out[i] = (VkQueueFamilyProperties){VK_QUEUE_COMPUTE_BIT | VK_QUEUE_TRANSFER_BIT, 2, 64, {1, 1, 1}};
    if (!out || *count > 2) *count = 2;
}

static void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue *out) {
    /* Asking twice must give the same handle, or validation loses track of the queue and checks nothing. */
    pthread_mutex_lock(&one_at_a_time);
    Feigned *queue = queues;
    while (queue->device && (queue->device != device || queue->number != 2 * family + index)) queue++;
    *queue = (Feigned){*(void **)device, device, 2 * family + index};
    pthread_mutex_unlock(&one_at_a_time);
    *out = (VkQueue)queue;
}

static VkResult QueueSubmit(VkQueue feigned, uint32_t count, const VkSubmitInfo *submits, VkFence fence) {
    VkDevice device = ((Feigned *)feigned)->device;
    VkQueue real;
    NEXT(vkGetDeviceQueue)(device, 0, 0, &real);
    pthread_mutex_lock(&one_at_a_time);
    VkResult result = submits ? NEXT(vkQueueSubmit)(real, count, submits, fence) : NEXT(vkQueueWaitIdle)(real);
    pthread_mutex_unlock(&one_at_a_time);
    return result;
}

static VkResult QueueWaitIdle(VkQueue feigned) { return QueueSubmit(feigned, 0, NULL, VK_NULL_HANDLE); }

static VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo *info,
                                  const VkAllocationCallbacks *a, VkCommandPool *out) {
    VkCommandPoolCreateInfo real = *info;
    real.queueFamilyIndex = 0;
    return NEXT(vkCreateCommandPool)(device, &real, a, out);
}

#define OURS(function) if (!strcmp(name, "vk" #function)) return (PFN_vkVoidFunction)function

PFN_vkVoidFunction device_function(VkDevice device, const char *name) {
    if (!strcmp(name, "vkGetDeviceProcAddr")) return (PFN_vkVoidFunction)device_function;
    OURS(GetDeviceQueue); OURS(QueueSubmit); OURS(QueueWaitIdle); OURS(CreateCommandPool);
    return next_device_function(device, name);
}

PFN_vkVoidFunction instance_function(VkInstance instance, const char *name) {
    if (!strcmp(name, "vkGetInstanceProcAddr")) return (PFN_vkVoidFunction)instance_function;
    OURS(CreateInstance); OURS(CreateDevice); OURS(GetPhysicalDeviceQueueFamilyProperties);
    return next_instance_function(instance, name);
}
