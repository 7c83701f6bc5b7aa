#version 450
// Turns each point about the origin, by an angle that grows with its distance.
layout(local_size_x = 64) in;

layout(set = 0, binding = 0) readonly buffer Points { vec2 points[]; };
layout(set = 0, binding = 1) writeonly buffer Turned { vec2 turned[]; };
layout(push_constant) uniform Constants { uint count; float twist; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i >= count) return;
    float angle = twist * length(points[i]);
    turned[i] = mat2(cos(angle), sin(angle), -sin(angle), cos(angle)) * points[i];
}
