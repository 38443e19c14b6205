"""The integer operators as WGSL shaders, which wgpu runs on Metal, Vulkan and DirectX."""
