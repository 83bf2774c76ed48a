// Stands in for src/kernels/hopper/ptx.cuh, which documents each function. Copies that signal a barrier
// complete at once, so one that starts too early overwrites what is still to be read.
#pragma once

#include "kernels/common/square_ptx.cuh"

namespace blockdraft::kernels {

class alignas(8) PhaseBarrier {
 public:
  void set_up(int arrivals) {
    arrivals_ = missing_arrivals_ = arrivals;
    missing_bytes_ = parity_ = 0;
  }

  void arrive() { arrive_expecting(0); }

  void arrive_expecting(int bytes) {
    emulator::expect(missing_arrivals_ > 0, "too many arrivals at a barrier");
    --missing_arrivals_;
    receive(-bytes);
  }

  void arrive_after_copies() {
    commit_copies();
    wait_for_copies();
    arrive();
  }

  void await(unsigned phase) {
    while (parity_ == phase % 2) emulator::wait_at(this);
  }

  void receive(int bytes) {
    missing_bytes_ -= bytes;
    if (missing_arrivals_ > 0 || missing_bytes_ != 0) return;
    missing_arrivals_ = arrivals_;
    parity_ ^= 1;
    emulator::notify(this);
  }

 private:
  int32_t missing_bytes_;
  uint32_t arrivals_ : 15;
  uint32_t missing_arrivals_ : 15;
  uint32_t parity_ : 1;
};

inline void publish_barriers() {}

struct BoxMap {
  const unsigned char* matrix;
  uint64_t rows;
  uint64_t row_bytes;
  uint32_t box_rows;
};

inline BoxMap map_boxes(const void* matrix, uint64_t rows, uint64_t row_bytes, uint32_t box_rows) {
  if ((std::bit_cast<uintptr_t>(matrix) | row_bytes) % 16 != 0) check(cudaErrorInvalidValue);
  return {static_cast<const unsigned char*>(matrix), rows, row_bytes, box_rows};
}

inline void copy_box_async(void* shared, const BoxMap& map, int row, int byte, PhaseBarrier& barrier,
                           uint64_t /*policy*/) {
  emulator::expect(std::bit_cast<uintptr_t>(shared) % 1024 == 0, "misaligned box");
  for (uint64_t i = 0; i < map.box_rows; ++i) {
    for (uint64_t j = 0; j < 128; ++j) {
      const bool inside = row + i < map.rows && byte + j < map.row_bytes;
      static_cast<unsigned char*>(shared)[i * 128 + (j ^ i % 8 * 16)] =
          inside ? map.matrix[(row + i) * map.row_bytes + byte + j] : 0;
    }
  }
  barrier.receive(map.box_rows * 128);
}

inline void store_matrices(void* row, const uint32_t (&in)[4]) {
  emulator::expect(std::bit_cast<uintptr_t>(row) % 16 == 0, "misaligned matrix row");
  const int lane = emulator::lane();
  for (int matrix = 0; matrix < 4; ++matrix) {
    void* own_row = __shfl_sync(~0U, row, matrix * 8 + lane / 4);
    static_cast<uint32_t*>(own_row)[lane % 4] = in[matrix];
  }
}

inline void store_matrices_transposed(void* row, const uint32_t (&in)[4]) {
  store_matrices(row,
                 {transpose_matrix(in[0]), transpose_matrix(in[1]), transpose_matrix(in[2]), transpose_matrix(in[3])});
}

}  // namespace blockdraft::kernels
