/* Prints the values and layouts of whichever nccl.h it is built against. */
#include <nccl.h>
#include <stdio.h>

#define VALUE(name) printf("%s = %lld\n", #name, (long long)(name));
#define FIELD(type, name) VALUE(offsetof(type, name)) VALUE(sizeof(((type*)0)->name))
#define START(type, initializer) \
    typedef type T;              \
    T value = initializer;       \
    VALUE(sizeof(type)) SET(size) SET(magic) SET(version)
#define SET(name) FIELD(T, name) VALUE((intptr_t)value.name)

static void config(void) {
    START(ncclConfig_t, NCCL_CONFIG_INITIALIZER)
    SET(blocking) SET(cgaClusterSize) SET(minCTAs) SET(maxCTAs) SET(netName) SET(splitShare)
    SET(trafficClass) SET(commName) SET(collnetEnable) SET(CTAPolicy) SET(shrinkShare) SET(nvlsCTAs)
    SET(nChannelsPerNetPeer) SET(nvlinkCentricSched) SET(graphUsageMode) SET(numRmaCtx)
    SET(maxP2pPeers) SET(graphStreamOrdering) SET(launchOrderImplicit) SET(numRmaSig)
    SET(rmaEagerInit) SET(hostCftMode) SET(nvlsHostMode)
}

static void call_config(void) {
    START(ncclCollConfig_t, NCCL_COLLCONFIG_INITIALIZER)
    SET(ext) SET(minCTAs) SET(maxCTAs) SET(nvlsCTAs) SET(cgaClusterSize) SET(algSelection)
    SET(forceAlgSelection) SET(CTAPolicy) SET(userProfilerTag) SET(launchCompletionEvent)
}

static void simulation(void) {
    START(ncclSimInfo_t, NCCL_SIM_INFO_INITIALIZER)
    SET(estimatedTime)
}

static void encryption(void) {
    START(ncclEncryptionConfig_t, NCCL_ENCRYPTION_CONFIG_INITIALIZER)
    SET(mode) SET(psk)
}

int main(void) {
    /* A VALUE for each constant that NVIDIA's header names. */
#include "constants.h"
    VALUE(NCCL_VERSION(2, 8, 4)) VALUE(NCCL_VERSION(2, 9, 0)) VALUE(NCCL_VERSION(3, 0, 1))
    VALUE(sizeof(ncclUniqueId)) VALUE(_Alignof(ncclUniqueId))
    VALUE(sizeof(ncclResult_t)) VALUE(sizeof(ncclRedOp_t)) VALUE(sizeof(ncclDataType_t))
    FIELD(ncclConfigExt_t, key.vendorId) FIELD(ncclConfigExt_t, key.optionId)
    FIELD(ncclConfigExt_t, val)
    FIELD(ncclWaitSignalDesc_t, opCnt) FIELD(ncclWaitSignalDesc_t, peer)
    FIELD(ncclWaitSignalDesc_t, sigIdx) FIELD(ncclWaitSignalDesc_t, ctx)
    config();
    call_config();
    simulation();
    encryption();
}
