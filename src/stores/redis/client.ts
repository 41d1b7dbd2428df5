/** `@redis/client`, which users install only if they use this store. */
import { missingDriver } from '../kit/index.js'

type ClientPackage = typeof import('@redis/client')

let loaded: ClientPackage | undefined

export async function loadClient(): Promise<ClientPackage> {
  try {
    const driver = await import('@redis/client')
    // A bundler that splits its output gives a CommonJS package only a default export.
    loaded = 'createClient' in driver ? driver : (driver as { default: ClientPackage }).default
    return loaded
  } catch (error) {
    throw missingDriver('@redis/client', error)
  }
}

/** The server has answered, with an error. */
export function isErrorReply(error: unknown): error is Error {
  return loaded !== undefined && error instanceof loaded.ErrorReply
}

/** The command was waiting when its own connection was destroyed. */
export function isDisconnect(error: unknown): boolean {
  return loaded !== undefined && error instanceof loaded.DisconnectsClientError
}
