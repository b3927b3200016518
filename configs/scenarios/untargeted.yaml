name: untargeted
description: Each image passes as any other class, which is ordinary robust accuracy
