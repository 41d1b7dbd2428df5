/** One argument of a command that an error suggests, quoted if a shell would take it otherwise. */
export function shellWord(text: string): string {
  return /^[\w:/.@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`
}
