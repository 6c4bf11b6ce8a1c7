_hooks = []
register_optimizer_step_post_hook = _hooks.append


class Optimizer:
    def __init__(self, state=()):
        self.param_groups, self.state = [], {number: {"average": tensor} for number, tensor in enumerate(state)}
        Optimizer.step.hooked = True

    def step(self):
        for hook in _hooks:
            hook(self, (), {})
