#pragma once

#include "ops/compression_jobs.h"

// Single-threaded compression kernels over the work items [begin, end) of a job. They run on the
// best SIMD target that this CPU supports. The caller must hold a FlushDenormalsGuard.
namespace shardline::ops::cpu {

// The maximum number of columns in a work item, so that their sums stay in the L1 cache.
inline constexpr Elements kStripWidth = 1024;

// An item is a row.
void run_job(const MultiplyRowsJob& job, Elements begin, Elements end);
// An item is up to kStripWidth columns of one strip.
void run_job(const MultiplyColumnsJob& job, Elements begin, Elements end);
// An item is an element, counted from job.begin.
void run_job(const ReconstructJob& job, Elements begin, Elements end);
// An item is a vector.
void run_job(const NormalizeJob& job, Elements begin, Elements end);
// An item is a vector after the pivot.
void run_job(const OrthogonalizeJob& job, Elements begin, Elements end);

// An item is a channel.
void run_job(const AbsmaxJob& job, Elements begin, Elements end);
// An item is an element.
void run_job(const QuantizeJob& job, Elements begin, Elements end);
void run_job(const DequantizeJob& job, Elements begin, Elements end);

}  // namespace shardline::ops::cpu
