/** What happens when two of `idempotent()`'s wrappers lie on one request's way. */
import { isDeepStrictEqual } from 'node:util'
import type { Guard } from '../../http/guard.js'
import { type TenantName, tenantNameOf } from '../../http/request.js'
import type { Policy } from '../../http/route.js'
import type { Run } from '../../http/run/run.js'

/** An enumerable member, for the reason that `beforeReplay` has one. */
const WRAPPER = 'unavez.idempotent'

/** Marks what `idempotent()` gives. An outer wrapper that sees the mark leaves the request to it, so its options win. */
export function asWrapper<Wrapper extends object>(wrapper: Wrapper): Wrapper {
  return Object.assign(wrapper, { [WRAPPER]: true })
}

export function isWrapper(value: unknown): boolean {
  return Object.hasOwn(Object(value), WRAPPER)
}

/** The settings of one wrapper. */
export interface Wrapping<Request> {
  readonly guard: Guard
  readonly policy: Policy
  tenantOf(request: Request): TenantName | Promise<TenantName>
}

/** Where a wrapper leaves its claim, on the request. */
export const CLAIM: unique symbol = Symbol('unavez.claim')

export interface Claim<Request> {
  readonly by: Wrapping<Request>
  readonly run: Run
}

/**
 * An outer wrapper could not see the inner one, and has claimed the key. Code between them may have had its effect, so
 * the claim cannot be made again. The inner one may stand aside only if it would have made the same claim.
 */
export async function checkAlike<Request>(
  { by: outer, run }: Claim<Request>,
  inner: Wrapping<Request>,
  request: Request,
): Promise<void> {
  if (outer === inner || run.hasEnded) {
    throw new Error('unavez has run this request already, and will not run it twice: retry with a new request')
  }
  const names = Object.keys({ ...outer.policy, ...inner.policy }) as (keyof Policy)[]
  const differences: string[] = names.filter((name) => !isDeepStrictEqual(outer.policy[name], inner.policy[name]))
  if (outer.guard !== inner.guard) differences.push('guard')
  if (tenantNameOf(await outer.tenantOf(request)) !== tenantNameOf(await inner.tenantOf(request))) {
    differences.push('tenant')
  }
  if (differences.length === 0) return
  throw new Error(
    `unavez guards this request twice, with another ${differences.join(' and ')} each time. ` +
      'Give the route its own idempotent() with nothing wrapped around it, or skip it in the outer one.',
  )
}
