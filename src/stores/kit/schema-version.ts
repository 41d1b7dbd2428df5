export function checkSchemaVersion(found: number, known: number): void {
  if (found <= known) return
  throw new Error(`its schema has version ${found}, and this unavez knows only up to ${known}: upgrade unavez`)
}
