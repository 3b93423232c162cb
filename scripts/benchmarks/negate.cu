// The streaming limit: the least work that still reads and writes every byte, 16 bytes to a thread.
extern "C" __global__ void negate(const float4* __restrict__ x, float4* __restrict__ y, long long packs) {
    const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < packs) {
        const float4 v = x[i];
        y[i] = float4{-v.x, -v.y, -v.z, -v.w};
    }
}
