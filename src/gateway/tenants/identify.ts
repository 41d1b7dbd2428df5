import { hash } from 'node:crypto'
import type { IncomingMessage } from 'node:http'
import { createRemoteJWKSet, decodeJwt, errors, jwtVerify } from 'jose'
import { request } from 'undici'
import { type Logger, messageOf } from '../../core/events.js'
import { REFUSALS, type Refusal } from '../../http/refusals.js'
import type { StoredResponse } from '../../http/response.js'
import type { BodyReading } from '../../http/route.js'
import { endToEnd, type HeaderMap } from '../headers.js'
import { GATEWAY_REFUSALS } from '../refusals.js'
import type { Settings } from '../settings.js'

export type Identity =
  | { readonly tenant: string | number; readonly forUpstream?: HeaderMap }
  /** `relayed` is the refusal in the words of whoever made it. */
  | { readonly refusal: Refusal; readonly relayed?: StoredResponse }

export interface Caller {
  readonly req: IncomingMessage
  readonly url: string
  /** As the upstream would get them. */
  readonly headers: HeaderMap
  body(): Promise<BodyReading>
}

export type Identify = (caller: Caller) => Identity | Promise<Identity>

const AUTH_TIMEOUT_MS = 4000

const unauthorized = (message: string, headers = {}): Identity => ({
  refusal: { ...REFUSALS.noTenant, message, headers },
})

export function identifier(settings: Settings, logger: Logger): Identify {
  const spec = settings.tenant
  switch (spec.kind) {
    case 'fixed':
      return () => ({ tenant: spec.name })
    case 'header':
      return (caller) => {
        const tenant = single(caller, spec.header)
        return tenant ? { tenant } : unauthorized(`The ${spec.header} header is required, once.`)
      }
    case 'api-key':
      return (caller) => byApiKey(single(caller, spec.header), spec.header)
    case 'jwt':
      return byJwt(settings, logger)
    case 'forward-auth':
      return async (caller) =>
        byForwardAuth(spec.url, settings, caller, await caller.body()).catch((error) => {
          logger.error({ cause: messageOf(error) }, 'the forward-auth endpoint failed')
          return { refusal: GATEWAY_REFUSALS.authUnavailable }
        })
  }
}

/** Undefined if it was sent twice: the upstream might read the other one. */
function single({ req, headers }: Caller, name: string): string | undefined {
  const value = (name === 'host' ? req.headers.host : headers[name])?.toString()
  return value?.includes(',') && req.headersDistinct[name]?.length !== 1 ? undefined : value
}

function byApiKey(value: string | undefined, header: string): Identity {
  const [, scheme = '', rest = ''] = /^(?:(bearer|basic|token)(?:\s+|$))?(.*)$/is.exec(value ?? '') ?? []
  // Stripe takes one key as a Bearer token or as a Basic user, and both must be one tenant.
  const credential =
    scheme.toLowerCase() === 'basic' ? Buffer.from(rest, 'base64').toString('latin1').replace(/:$/, '') : rest
  if (!credential) return unauthorized(`The ${header} header is required, once, with your API key.`)
  if (expires(credential)) {
    return unauthorized(
      'This token expires, and a retry with its successor would run again. The gateway needs --tenant jwt for it.',
    )
  }
  return { tenant: `key-${hash('sha256', credential, 'base64url').slice(0, 22)}` }
}

function expires(credential: string): boolean {
  const token = credential.split(' ').at(-1) ?? ''
  try {
    return token.includes('.') && decodeJwt(token).exp !== undefined
  } catch {
    return false
  }
}

function byJwt({ jwksUrl, jwtIssuer = '', jwtAudience = '', jwtClaim }: Settings, logger: Logger): Identify {
  const keys = createRemoteJWKSet(jwksUrl as URL, { timeoutDuration: AUTH_TIMEOUT_MS })
  const challenge = { 'www-authenticate': 'Bearer' }
  return async (caller) => {
    const token = /^bearer\s+(\S+)$/i.exec(single(caller, 'authorization') ?? '')?.[1]
    if (!token) return unauthorized('A Bearer token is required.', challenge)
    try {
      const { payload } = await jwtVerify(token, keys, { issuer: jwtIssuer, audience: jwtAudience })
      const tenant = payload[jwtClaim]
      // A number past 2^53 has been rounded, perhaps to another tenant's.
      if (typeof tenant === 'string' || Number.isSafeInteger(tenant)) return { tenant: tenant as string | number }
      return unauthorized(`The token has no usable ${jwtClaim} claim.`, challenge)
    } catch (error) {
      const keysFailed = !(error instanceof errors.JOSEError) || /GENERIC|JWKS_TIMEOUT|JWKS_INVALID/.test(error.code)
      if (!keysFailed) return unauthorized(`The token was refused: ${messageOf(error)}.`, challenge)
      logger.error({ cause: messageOf(error) }, 'the JWKS could not be fetched')
      return { refusal: GATEWAY_REFUSALS.authUnavailable }
    }
  }
}

async function byForwardAuth(endpoint: URL, settings: Settings, caller: Caller, body: BodyReading): Promise<Identity> {
  const { method = '' } = caller.req
  const { host: _host, 'content-length': _length, 'x-forwarded-body-sha256': _digest, ...headers } = caller.headers
  const whole = body instanceof Uint8Array
  const answer = await request(endpoint, {
    method: settings.authForwardBody ? 'POST' : 'GET',
    body: settings.authForwardBody && whole ? body : null,
    headers: {
      ...headers,
      // Traefik's names, then those that nginx users set.
      'x-forwarded-method': method,
      'x-forwarded-uri': caller.url,
      'x-original-method': method,
      'x-original-uri': caller.url,
      ...(whole && { 'x-forwarded-body-sha256': hash('sha256', body) }),
    },
    signal: AbortSignal.timeout(AUTH_TIMEOUT_MS),
  })
  const relayed = { status: answer.statusCode, headers: endToEnd(answer.headers), body: await answer.body.bytes() }
  const { status } = relayed
  if (status >= 500) throw new Error(`it answered ${status}`)
  if (status >= 300) {
    const advice = Object.entries(relayed.headers).filter(([name]) =>
      ['www-authenticate', 'retry-after', 'location'].includes(name),
    )
    const message = 'The request was not authorised.'
    return { refusal: { status, code: 'AUTH_REFUSED', message, headers: Object.fromEntries(advice) }, relayed }
  }
  const tenant = relayed.headers[settings.authTenantHeader]
  if (typeof tenant !== 'string' || !tenant)
    throw new Error(`its ${status} did not name the tenant in ${settings.authTenantHeader}`)
  const copied = Object.entries(relayed.headers).filter(([name]) => settings.authResponseHeaders.includes(name))
  return { tenant, forUpstream: Object.fromEntries(copied) }
}
