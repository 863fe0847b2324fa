// Serves the C interface over standard input and output, for builds that Python cannot load. drivers.py is the client.
//
// It first prints the supported instruction sets on one line, and their int8 names on another. Then, for each request:
//   in:  an AnyreelAttention; a count; for each buffer, the offset of its pointer in that struct, its size, its bytes
//   out: the status; the bytes of `out`, then of `lse` if there is one
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "anyreel.h"

static void receive(void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(2);
}

static int64_t receive_number() {
    int64_t number;
    receive(&number, sizeof number);
    return number;
}

int main() {
    for (int isa = 0; anyreel_isa_name(isa); ++isa)
        if (anyreel_isa_supported(isa)) printf("%s=%d ", anyreel_isa_name(isa), isa);
    printf("\n");
    for (int isa = 0; anyreel_isa_name(isa); ++isa)
        if (anyreel_int8_name(isa)) printf("%s=%s ", anyreel_isa_name(isa), anyreel_int8_name(isa));
    printf("\n");
    fflush(stdout);

    for (AnyreelAttention problem; fread(&problem, sizeof problem, 1, stdin) == 1; fflush(stdout)) {
        std::map<size_t, std::vector<char>> buffers;  // each of its exact size, for AddressSanitizer
        for (int64_t count = receive_number(); count > 0; --count) {
            const size_t field = receive_number();
            std::vector<char>& buffer = buffers[field] = std::vector<char>(receive_number());
            char* const data = buffer.data();
            receive(data, buffer.size());
            memcpy(reinterpret_cast<char*>(&problem) + field, &data, sizeof data);
        }

        AnyreelJob* job = nullptr;
        int64_t status;
        do status = anyreel_attention_run(&problem, 0, &job);  // no time at all: it pauses wherever it can
        while (status == ANYREEL_PAUSED);
        anyreel_attention_free(job);

        fwrite(&status, sizeof status, 1, stdout);
        for (size_t field : {offsetof(AnyreelAttention, out), offsetof(AnyreelAttention, lse)})
            if (buffers.count(field)) fwrite(buffers[field].data(), 1, buffers[field].size(), stdout);
    }
}
