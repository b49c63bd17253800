from jaxops.kernels import registry


def test_every_attribute_is_read_or_declared_irrelevant():
    unread = {op: kernel.unread_attrs() for op, kernel in registry.all_kernels().items()}
    assert {op: names for op, names in unread.items() if names} == {}
