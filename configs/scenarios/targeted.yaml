name: targeted
description: Each image passes as one other class, drawn at random, which is ordinary targeted robustness
