"""Operations on finished splats: floaters and the subject, a proxy mesh, and lighting from the capture."""
