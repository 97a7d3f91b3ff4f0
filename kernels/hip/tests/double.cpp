// A double of libamdhip64 and libhiprtc, with two cards: a gfx90a and a gfx1201. Kernels are compiled by g++ and run at
// once under the emulator's shim. It refuses what ROCm's documentation forbids, and any call can be made to fail.
// tests/run-hip builds it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {
enum Status {
    OK,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NO_DEVICE = 100,
    INVALID_DEVICE,
    INVALID_IMAGE = 200,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ALREADY_REGISTERED = 712,
    LAUNCH_FAILURE = 719,
    IN_CAPTURE = 900
};
enum Kind { MEMORY, PIN, STREAM, EVENT, GRAPH, EXECUTABLE, MODULE };
constexpr size_t CARD_MEMORY = 8ull << 30;

struct Launch {
    void* module;
    unsigned grid[3], threads, shared;
    std::vector<unsigned long long> args;
};
struct Object {
    Kind kind;
    int card;
    size_t bytes;
    // A stream's capture, or a graph's nodes.
    std::vector<Launch> launches;
    // Whether a stream is capturing, or an event has not been asked about since its record.
    bool busy;
};

std::recursive_mutex lock;
std::map<const void*, Object> objects;
std::map<std::string, int> calls;
std::string failing;
int spared, failure;
int integrated = -1;
// After a kernel's fault, as on a card, nothing works any more.
bool lost;
thread_local int card;
thread_local bool capturing;

int enter(const char* name) {
    calls[name]++;
    return failing == name && spared-- == 0 ? failure : OK;
}
#define ENTER                         \
    std::lock_guard held(lock);       \
    if (int status = enter(__func__)) \
    return status
#define REQUIRE(condition, status) \
    if (!(condition))              \
    return status
// A call that may wait for the card, which a thread that captures must not make.
#define ENTER_BLOCKING               \
    ENTER;                           \
    REQUIRE(!capturing, IN_CAPTURE); \
    REQUIRE(!lost, LAUNCH_FAILURE)
// Every handle must be live, and belong to the thread's current card.
#define TAKE(name, handle, wanted)                                                                                    \
    REQUIRE(objects.count(handle) && objects[handle].kind == wanted && objects[handle].card == card, INVALID_HANDLE); \
    [[maybe_unused]] Object& name = objects[handle]

void* add(void* address, Kind kind, size_t bytes = 0) {
    objects[address] = {kind, card, bytes};
    return address;
}
int destroy(void* handle, Kind kind) {
    TAKE(object, handle, kind);
    objects.erase(handle);
    if (kind != PIN && kind != MODULE)
        free(handle);
    return OK;
}
bool lies_in(Kind kind, const void* start, size_t bytes) {
    auto after = objects.upper_bound(start);
    if (after-- == objects.begin())
        return false;
    return after->second.kind == kind && (const char*)start + bytes <= (const char*)after->first + after->second.bytes;
}

int run(const Launch& launch) {
    auto entry =
        (const char* (*)(const unsigned*, unsigned, unsigned, const void*, unsigned))dlsym(launch.module, "launch");
    if (const char* fault =
            lost ? nullptr : entry(launch.grid, launch.threads, launch.shared, launch.args.data(), card ? 32 : 64)) {
        fprintf(stderr, "a kernel faulted: %s\n", fault);
        lost = true;
    }
    return OK;
}
std::string output_of(const std::string& command, int& status) {
    std::string output;
    FILE* pipe = popen(command.c_str(), "r");
    for (int byte; (byte = fgetc(pipe)) != EOF;)
        output += (char)byte;
    status = pclose(pipe);
    return output;
}
}

extern "C" {
// Makes one call fail, after sparing some of that name. It also forgets what was held, and brings back a lost card.
void double_fail(const char* name, int spare, int status) {
    std::lock_guard held(lock);
    failing = name;
    spared = spare;
    failure = status;
    lost = false;
    integrated = -1;
    calls.clear();
    std::erase_if(objects, [](auto& entry) { return entry.second.kind != MODULE; });
}
// Until the next `double_fail`, this card is an integrated GPU.
void double_integrate(int device) {
    integrated = device;
}
// Each function called since `double_fail`, with the number of calls.
const char* double_calls() {
    std::lock_guard held(lock);
    static std::string list;
    list.clear();
    for (auto& [name, count] : calls)
        list += name + " " + std::to_string(count) + "\n";
    return list.c_str();
}
// What has not been given back. Modules never are.
int double_held() {
    std::lock_guard held(lock);
    int count = 0;
    for (auto& [handle, object] : objects)
        count += object.kind != MODULE;
    return count;
}

const char* hipGetErrorName(int status) {
    return status == OUT_OF_MEMORY    ? "hipErrorOutOfMemory"
           : status == LAUNCH_FAILURE ? "hipErrorLaunchFailure"
                                      : "hipErrorUnknown";
}
int hipRuntimeGetVersion(int* version) {
    ENTER;
    *version = 79912345;
    return OK;
}
int hipDriverGetVersion(int* version) {
    ENTER;
    *version = 79912345;
    return OK;
}
int hipGetDeviceCount(int* count) {
    ENTER;
    *count = 2;
    return OK;
}
int hipSetDevice(unsigned device) {
    ENTER;
    REQUIRE(device < 2, INVALID_DEVICE);
    card = device;
    return OK;
}
int hipMemGetInfo(size_t* available, size_t* total) {
    ENTER;
    *total = CARD_MEMORY;
    *available = CARD_MEMORY - (100 << 20);
    return OK;
}
int hipGetDevicePropertiesR0600(char* properties, int device) {
    ENTER;
    memset(properties, 0x55, 1472);
    strcpy(properties, device ? "A double of a Radeon" : "");
    strcpy(properties + 1160, device ? "gfx1201" : "gfx90a:sramecc+:xnack-");
    return OK;
}
int hipDeviceGetPCIBusId(char* id, int length, int device) {
    ENTER;
    snprintf(id, length, "FFFF:0%d:00.0", device);
    return OK;
}
int hipDeviceGetAttribute(int* value, int attribute, int device) {
    ENTER;
    // Integrated, bus width, memory clock, multiprocessors, shared memory, wave size and steady clock.
    std::map<int, int> values = {{16, device == integrated},
                                 {59, device ? 256 : 4096},
                                 {60, device ? 1250000 : 1600000},
                                 {63, 4},
                                 {74, 65536},
                                 {87, device ? 32 : 64},
                                 {10017, 100000}};
    REQUIRE(values.count(attribute), INVALID_VALUE);
    *value = values[attribute];
    return OK;
}

int hipMalloc(void** address, size_t bytes) {
    ENTER_BLOCKING;
    REQUIRE(bytes < CARD_MEMORY, OUT_OF_MEMORY);
    *address = add(memset(aligned_alloc(256, bytes / 256 * 256 + 256), 0xff, bytes), MEMORY, bytes);
    return OK;
}
int hipFree(void* address) {
    ENTER;
    return destroy(address, MEMORY);
}
int hipHostRegister(void* start, size_t bytes, unsigned flags) {
    ENTER_BLOCKING;
    // Mapped, and not coarse-grained.
    REQUIRE(bytes && (flags & ~1) == 2, INVALID_VALUE);
    REQUIRE(!lies_in(PIN, start, 1), ALREADY_REGISTERED);
    add(start, PIN, bytes);
    return OK;
}
int hipHostGetDevicePointer(void** address, void* start, unsigned flags) {
    ENTER;
    REQUIRE(!flags && lies_in(PIN, start, 1), INVALID_VALUE);
    *address = start;
    return OK;
}
int hipHostUnregister(void* start) {
    ENTER;
    return destroy(start, PIN);
}
int hipMemcpyHtoD(void* to, const void* from, size_t bytes) {
    ENTER_BLOCKING;
    REQUIRE(lies_in(MEMORY, to, bytes), INVALID_VALUE);
    memcpy(to, from, bytes);
    return OK;
}
int hipMemcpyDtoH(void* to, const void* from, size_t bytes) {
    ENTER_BLOCKING;
    REQUIRE(lies_in(MEMORY, from, bytes), INVALID_VALUE);
    memcpy(to, from, bytes);
    return OK;
}
int hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, void* handle) {
    ENTER;
    TAKE(stream, handle, STREAM);
    REQUIRE(!stream.busy && lies_in(MEMORY, to, bytes), INVALID_VALUE);
    // A copy from pinned memory must lie within one registration.
    REQUIRE(!lies_in(PIN, from, 1) || lies_in(PIN, from, bytes), INVALID_VALUE);
    memcpy(to, from, bytes);
    return OK;
}

int hipStreamCreateWithFlags(void** stream, unsigned flags) {
    ENTER;
    REQUIRE(flags == 1, INVALID_VALUE);
    *stream = add(malloc(1), STREAM);
    return OK;
}
int hipStreamDestroy(void* stream) {
    ENTER;
    return destroy(stream, STREAM);
}
int hipEventCreateWithFlags(void** event, unsigned flags) {
    ENTER;
    REQUIRE(flags == 2, INVALID_VALUE);
    *event = add(malloc(1), EVENT);
    return OK;
}
int hipEventDestroy(void* event) {
    ENTER;
    return destroy(event, EVENT);
}
int hipEventRecord(void* handle, void* on) {
    ENTER;
    TAKE(event, handle, EVENT);
    TAKE(stream, on, STREAM);
    event.busy = true;
    return OK;
}
int hipStreamWaitEvent(void* on, void* handle, unsigned flags) {
    ENTER;
    TAKE(event, handle, EVENT);
    TAKE(stream, on, STREAM);
    return flags ? INVALID_VALUE : OK;
}
int hipEventQuery(void* handle) {
    ENTER_BLOCKING;
    TAKE(event, handle, EVENT);
    return std::exchange(event.busy, false) ? NOT_READY : OK;
}
int hipDeviceSynchronize() {
    ENTER_BLOCKING;
    return OK;
}

// An image is its length and a shared library.
int hipModuleLoadData(void** module, const size_t* image) {
    ENTER_BLOCKING;
    // The file stays open, so that each module has its own name and so its own variables.
    int file = memfd_create("module", MFD_CLOEXEC);
    REQUIRE(write(file, image + 1, *image) == (ssize_t)*image, INVALID_IMAGE);
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    REQUIRE(*module, INVALID_IMAGE);
    add(*module, MODULE);
    return OK;
}
int hipModuleGetFunction(void** function, void* handle, const char* name) {
    ENTER;
    TAKE(module, handle, MODULE);
    REQUIRE(dlsym(handle, name), NOT_FOUND);
    *function = handle;
    return OK;
}
int hipModuleUnload(void* module) {
    ENTER;
    return destroy(module, MODULE);
}
int hipModuleLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned height,
                          unsigned depth, unsigned shared, void* on, void** parameters, void** extra) {
    ENTER;
    TAKE(module, function, MODULE);
    TAKE(stream, on, STREAM);
    REQUIRE(height == 1 && depth == 1 && (unsigned long long)x * threads >> 32 == 0 && shared <= 65536, INVALID_VALUE);
    REQUIRE(!parameters && extra[0] == (void*)1 && extra[2] == (void*)2 && extra[4] == (void*)3, INVALID_VALUE);
    size_t words = (*(size_t*)dlsym(function, "args_bytes") + 7) / 8 + 1;
    REQUIRE(*(size_t*)extra[3] == 8 * words, INVALID_VALUE);
    Launch launch = {function, {x, y, z}, threads, shared, std::vector<unsigned long long>(words)};
    memcpy(launch.args.data(), extra[1], 8 * words);
    if (!stream.busy)
        return run(launch);
    stream.launches.push_back(launch);
    return OK;
}

int hipStreamBeginCapture(void* handle, int mode) {
    ENTER;
    TAKE(stream, handle, STREAM);
    REQUIRE(!stream.busy && mode == 1, ILLEGAL_STATE);
    stream.launches.clear();
    capturing = stream.busy = true;
    return OK;
}
// A capture ends even if it has failed.
int hipStreamEndCapture(void* handle, void** graph) {
    std::lock_guard held(lock);
    TAKE(stream, handle, STREAM);
    REQUIRE(stream.busy && capturing, ILLEGAL_STATE);
    capturing = stream.busy = false;
    if (int status = enter(__func__))
        return status;
    objects[*graph = add(malloc(1), GRAPH)].launches = stream.launches;
    return OK;
}
int hipGraphInstantiate(void** executable, void* handle, void**, char*, size_t) {
    ENTER;
    TAKE(graph, handle, GRAPH);
    objects[*executable = add(malloc(1), EXECUTABLE)].launches = graph.launches;
    return OK;
}
int hipGraphDestroy(void* graph) {
    ENTER;
    return destroy(graph, GRAPH);
}
int hipGraphExecDestroy(void* executable) {
    ENTER;
    return destroy(executable, EXECUTABLE);
}
int hipGraphLaunch(void* handle, void* on) {
    ENTER;
    TAKE(graph, handle, EXECUTABLE);
    TAKE(stream, on, STREAM);
    for (const Launch& launch : graph.launches)
        run(launch);
    return OK;
}

struct Program {
    std::string source, log, code;
};
int hiprtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) {
    ENTER;
    *program = new Program{source};
    return OK;
}
int hiprtcDestroyProgram(Program** program) {
    delete *program;
    return OK;
}
int hiprtcCompileProgram(Program* program, int count, const char** options) {
    {
        ENTER;
        std::string all;
        for (int i = 0; i < count; i++)
            all += options[i];
        REQUIRE(all.find("--offload-arch=gfx") != all.npos, 5);
    }
    size_t macro = program->source.find("\nKERNEL(");
    if (macro == std::string::npos)
        return OK;
    size_t start = macro + strlen("\nKERNEL(");
    std::string entry = program->source.substr(start, program->source.find(',', start) - start);
    char path[] = "/tmp/hip-double-XXXXXX";
    int file = mkstemp(path);
    int status;
    dprintf(file, "#include \"fibers.h\"\n#include \"amd.h\"\n%sEXPORT_KERNEL(%s)", program->source.c_str(),
            entry.c_str());
    close(file);
    std::string name = path;
    program->log = output_of("g++ '@" SHIM "/flags' '-I" SHIM "' -x c++ " + name + " -o " + name + ".so 2>&1", status);
    int ignored;
    std::string library = output_of("cat " + name + ".so 2>&1; rm -f " + name + " " + name + ".so", ignored);
    size_t length = library.size();
    program->code = std::string((char*)&length, sizeof length) + library;
    return status ? 6 : OK;
}
int hiprtcGetCodeSize(Program* program, size_t* size) {
    ENTER;
    *size = program->code.size();
    return OK;
}
int hiprtcGetCode(Program* program, char* code) {
    ENTER;
    program->code.copy(code, program->code.size());
    return OK;
}
int hiprtcGetProgramLogSize(Program* program, size_t* size) {
    *size = program->log.size();
    return OK;
}
int hiprtcGetProgramLog(Program* program, char* log) {
    program->log.copy(log, program->log.size());
    return OK;
}
}
