"""Where the bytes of a graph's weights are kept, and how Lahar knows that they have not changed."""
