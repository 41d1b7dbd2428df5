/** The rule of a whole app: its guard covers a route's last function, and each earlier one must be declared. */

/** An enumerable member, so that it lasts through wrappers that copy members, as `express-async-errors` does. */
const DECLARED = 'unavez.beforeReplay'

/**
 * Declares that middleware, a hook or an interceptor has no effect, so that it may run on every retry, before any replay.
 * It marks and returns what it is given.
 *
 * @example
 * const requireAdmin = beforeReplay((req, res, next) => (req.user.isAdmin ? next() : res.sendStatus(403)))
 */
export function beforeReplay<Check extends object>(check: Check): Check {
  if (typeof check !== 'function' && !('intercept' in Object(check))) {
    throw new TypeError('beforeReplay() takes one middleware function, hook or interceptor')
  }
  return Object.assign(check, { [DECLARED]: true })
}

/** An instance of a declared class is declared. A subclass is not, since it may add an effect. */
export function isDeclared(check: object): boolean {
  return Object.hasOwn(check, DECLARED) || Object.hasOwn(Object(check.constructor), DECLARED)
}

/** The error for a route unless all of `earlier`, the functions that come before its guard, are declared. */
export function refusalOf(route: string, earlier: readonly object[]): Error | undefined {
  const undeclared = earlier.flatMap((one, index) => {
    const { name } = typeof one === 'function' ? one : one.constructor
    return isDeclared(one) ? [] : [`function ${index + 1}${name && ` (${name})`}`]
  })
  if (undeclared.length === 0) return undefined
  return new Error(
    `unavez refuses ${route}, because ${undeclared.join(' and ')} would run before its guard, on every retry. ` +
      'Declare a check that has no effect with beforeReplay(check), where it is made. ' +
      'Move anything that has an effect inside idempotent().',
  )
}
