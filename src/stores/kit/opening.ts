/** The rules and the errors that every store has for opening. */
import { type Logger, messageOf } from '../../engine/events.js'
import { shellWord } from '../../engine/shell-word.js'

export interface OpenOptions {
  /** Whether to create a store where there is none. Default: false, since in an empty store every retry pays again. */
  readonly create?: boolean | undefined
  /** Is told when the store stops. Default: JSON lines on standard error. */
  readonly logger?: Logger | undefined
  /** @internal A command or a console takes no payment, so it has no heartbeat, and never stops the store for others. */
  readonly isCommand?: boolean | undefined
  /** @internal Lets a command upgrade an older version's store, which shuts that version out. A service always may. */
  readonly mayUpgrade?: boolean | undefined
  /** @internal Makes a command refuse a SQLite file that has other tables, as a service does. */
  readonly needsOwnFile?: boolean | undefined
}

/** The place can be reached, and holds no store. A driver also throws it when its store goes away. */
export class NoStoreError extends Error {
  override readonly name = 'NoStoreError'
  readonly code = 'UNAVEZ_NO_STORE'
}

/** A mistyped address or a new release folder must not become an empty store. */
export function mayCreate({ create }: OpenOptions): boolean {
  return create === true
}

/** A look at the keys with a newer unavez must not stop the service that is running. */
export function assertMayUpgrade(options: OpenOptions): void {
  const { isCommand, mayUpgrade } = options
  if (!isCommand || mayUpgrade) return
  throw new Error(
    'it is the store of an older unavez, or its upgrade has not ended. Use the version that your service runs. Or ' +
      'upgrade the store, which stops every older process for good: npx unavez store init --store URL',
  )
}

/** The error for a store that did not open. `url` goes into the command that it suggests, so it must hold no secret. */
export function cannotOpen(what: string, cause: unknown, url = 'URL'): Error {
  const message = `Cannot open ${what}: ${messageOf(cause)}`
  if (!(cause instanceof NoStoreError)) return new Error(message, { cause })
  return new NoStoreError(
    `${message}. If the service has run before, find its store: in an empty one, retries pay again. ` +
      'unavez creates a store only on purpose. In a test, pass { create: true }. ' +
      `For a new service, run once: npx unavez store init --store ${shellWord(url)}`,
  )
}

export function checkSchemaVersion(found: number, known: number): void {
  if (found <= known) return
  throw new Error(`its schema has version ${found}, and this unavez knows only up to ${known}: upgrade unavez`)
}

/** Whether a store checks that its server keeps every commit, takes the user's word for that, or does without. */
export type Durability = 'check' | 'vouched' | 'accept-lost-keys'

const PARAMETER = /([?&])durability=([^&]*)(&?)/

/** Takes the parameter `durability` out of a URL, which may name several hosts. It overrules the option. */
export function takeDurability(url: string, option: Durability = 'check'): { url: string; durability: Durability } {
  const durability = PARAMETER.exec(url)?.[2] ?? option
  if (durability !== 'check' && durability !== 'vouched' && durability !== 'accept-lost-keys')
    throw new RangeError(`durability is ${durability}: write check, vouched or accept-lost-keys`)
  return { url: url.replace(PARAMETER, (_, before, _value, after) => (after ? before : '')), durability }
}

/** The error for a server's `setting`, as it stands, where a store needs `wanted`. */
export function mayForget(setting: string, wanted: string): Error {
  return new Error(
    `it runs with ${setting} and could forget keys: set ${wanted}. ` +
      'If its host keeps every commit in another way, add durability=vouched to the URL',
  )
}

/**
 * The error for a driver that users install only if they need it. Load such a driver with `await import()` directly
 * inside a `try`, and elsewhere import only its types: a bundler then builds without it.
 *
 * @example
 * try { return await import('mongodb') } catch (error) { throw missingDriver('mongodb', error) }
 */
export function missingDriver(name: string, cause: unknown): Error {
  const { code } = cause as { code?: unknown }
  const isAbsent = code === 'ERR_MODULE_NOT_FOUND' || code === 'MODULE_NOT_FOUND'
  const problem = isAbsent ? 'which is not installed' : `which did not load (${messageOf(cause)})`
  return new Error(`This store needs the package ${name}, ${problem}. Run: npm install ${name}`, { cause })
}
