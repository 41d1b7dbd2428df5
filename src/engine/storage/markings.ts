/** A marking as an entry of its service's note, where it stands among the namings. */

/** The settings that a marker's name depends on. Version 0.1.0 did not store what it ignored. */
export interface Marking {
  readonly naming: string
  readonly ignore?: readonly string[]
  readonly headers?: readonly string[] | undefined
}

export function entryOf({ naming, ignore, headers }: Marking): string {
  return JSON.stringify({ naming, ignore: ignore?.toSorted(), headers })
}

/** A naming starts with a header's name, or with `@`. */
export function isMarking(entry: string): boolean {
  return entry.startsWith('{')
}

export function markingIn(entry: string): Marking {
  return JSON.parse(entry)
}
