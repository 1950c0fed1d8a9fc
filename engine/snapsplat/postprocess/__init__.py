"""Operations on finished splats: cleanup, a proxy mesh and an environment map."""
