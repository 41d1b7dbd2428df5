/** JavaScript has no compiler to catch a misspelt option, and one that is ignored can leave responses unencrypted. */
export function checkOptionNames(owner: string, options: object, known: readonly string[]): void {
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || known.includes(name)) continue
    const stem = name.toLowerCase().slice(0, 5)
    const similar = known.filter((other) => other.toLowerCase().startsWith(stem))
    const advice =
      similar.length > 0
        ? `Did you mean ${similar.join(' or ')}?`
        : `The options are ${known.filter((other) => other !== 'runtime').join(', ')}.`
    throw new TypeError(`${name} is not an option of ${owner}. ${advice}`)
  }
}

export function checkFunction(name: string, value: unknown): void {
  if (value !== undefined && typeof value !== 'function') throw new TypeError(`${name} is not a function`)
}

export function toFlag(name: string, value: unknown): boolean {
  if (value === undefined || typeof value === 'boolean') return value === true
  throw new TypeError(`${name} is ${JSON.stringify(value)}: write true or false`)
}

/** A name that the user chooses, and that is stored and shown: a service's, a step's or a defined operation's. */
export function checkName(what: string, name: unknown): string {
  if (typeof name === 'string' && /^\P{Cc}{1,200}$/u.test(name) && name.isWellFormed()) return name
  throw new TypeError(`${what} must be text of 1 to 200 characters, on one line`)
}
