import { type Logger, messageOf } from '../../engine/events.js'
import type { Caller } from '../../http/request.js'
import type { HeaderMap } from '../headers.js'
import { GATEWAY_REFUSALS } from '../refusals.js'
import type { Settings } from '../settings.js'
import type { Upstream } from '../upstream.js'
import { byApiKey } from './api-key.js'
import { byForwardAuth } from './forward-auth.js'
import { type Identify, type Refused, singleHeader, unauthorized, type Visit } from './identity.js'
import { byJwt } from './jwt.js'
import type { TenantSpec } from './spec.js'
import { byWhoami } from './whoami.js'

export type Identified = { readonly caller: Caller; readonly forUpstream: HeaderMap | undefined } | Refused

/** Returns what names the sender of a request, under the tenant setting and under each previous one. */
export function identifier(
  settings: Settings,
  upstream: Upstream,
  keyHeaders: readonly string[],
  logger: Logger,
): (visit: Visit) => Promise<Identified> {
  const unavailableOnFailure =
    (failure: string, identify: Identify): Identify =>
    async (visit) => {
      try {
        return await identify(visit)
      } catch (error) {
        logger.error({ cause: messageOf(error) }, failure)
        return { refusal: GATEWAY_REFUSALS.authUnavailable }
      }
    }

  const identifierFor = (spec: TenantSpec): Identify => {
    switch (spec.kind) {
      case 'fixed':
        return () => ({ tenant: spec.name })
      case 'header':
        return byHeader(spec.header)
      case 'api-key':
        return byApiKey(spec.header)
      case 'jwt': {
        const expected = {
          issuer: spec.issuer ?? '',
          audience: settings.jwtAudience ?? '',
          clientIds: settings.jwtClientIds,
        }
        const identify = byJwt(spec.claim, settings.jwksUrl as URL, expected)
        return unavailableOnFailure('the JWKS could not be fetched', identify)
      }
      case 'forward-auth':
        return unavailableOnFailure('the forward-auth endpoint failed', byForwardAuth(spec.url, spec.header, settings))
      case 'whoami':
        return unavailableOnFailure(
          'the whoami request failed',
          byWhoami(spec.path, spec.pointer, upstream, keyHeaders),
        )
    }
  }

  const current = identifierFor(settings.tenant)
  const previous = settings.previousTenants.map(identifierFor)

  return async (visit) => {
    const now = await current(visit)
    if ('refusal' in now) return now
    const formerTenants: string[] = []
    for (const identify of previous) {
      const then = await identify(visit)
      if ('tenant' in then) formerTenants.push(then.tenant)
      // With a former name in doubt, an old key could be missed and run again.
      else if (then.refusal === visit.busy) return then
      else if (!meansStranger(then)) return { refusal: GATEWAY_REFUSALS.authUnavailable }
    }
    return { caller: { tenant: now.tenant, formerTenants }, forUpstream: now.forUpstream }
  }
}

function byHeader(header: string): Identify {
  return (visit) => {
    const tenant = singleHeader(visit, header)
    return tenant ? { tenant } : unauthorized(`The ${header} header is required, once.`)
  }
}

/** Whether a refusal says that this credential has no name. A redirect leads to a login page. */
function meansStranger({ refusal: { status } }: Refused): boolean {
  return status === 401 || status === 403 || status < 400
}
