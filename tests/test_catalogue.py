from jaxops.kernels import registry


def test_every_attribute_is_read_or_declared_irrelevant():
    unread = {op: kernel.unread_attrs() for op, kernel in registry.all_kernels().items()}
    assert {op: names for op, names in unread.items() if names} == {}


def test_the_command_lists_ops(command):
    said = " ".join(command("ops", "conv2d").split())
    assert "Conv2D nn device" in said and "Conv2DBackpropInput" in said
    assert "did you mean" in command("ops", "Konv2D", fails=True)
