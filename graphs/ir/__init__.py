"""The intermediate representation: types, symbolic sizes, primitives, traced values, layouts and layers."""
