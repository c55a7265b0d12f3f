"""From runs to a submission: scoring, the tree, and checks on anyone's."""
