import { messageOf } from '../../engine/events.js'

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
