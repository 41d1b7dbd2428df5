import { type Logger, messageOf } from '../../engine/events.js'

export interface OpenOptions {
  /** Whether to create a store where there is none. Default: false, since in an empty store every retry pays again. */
  readonly create?: boolean | undefined
  /** Is told when the store stops. Default: JSON lines on standard error. */
  readonly logger?: Logger | undefined
  /** @internal A command or a console takes no payment, so it has no heartbeat, and never stops the store for others. */
  readonly isCommand?: boolean | undefined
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

/** The error for a store that did not open. `url` goes into the command that it suggests, so it must hold no secret. */
export function cannotOpen(what: string, cause: unknown, url = 'URL'): Error {
  const message = `Cannot open ${what}: ${messageOf(cause)}`
  if (!(cause instanceof NoStoreError)) return new Error(message, { cause })
  const quoted = /^[\w:/.@-]+$/.test(url) ? url : `'${url.replaceAll("'", "'\\''")}'`
  return new NoStoreError(
    `${message}. If the service has run before, find its store: in an empty one, retries pay again. ` +
      'unavez creates a store only on purpose. In a test, pass { create: true }. ' +
      `For a new service, run once: npx unavez store init --store ${quoted}`,
  )
}

export function checkSchemaVersion(found: number, known: number): void {
  if (found <= known) return
  throw new Error(`its schema has version ${found}, and this unavez knows only up to ${known}: upgrade unavez`)
}
