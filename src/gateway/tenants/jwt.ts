import { setTimeout as sleep } from 'node:timers/promises'
import { createRemoteJWKSet, errors, type JWTPayload, jwtVerify } from 'jose'
import { messageOf } from '../../engine/events.js'
import { AUTH_TIMEOUT_MS, type Identify, singleHeader, unauthorized } from './identity.js'

const CHALLENGE = { 'www-authenticate': 'Bearer' }
/** How far the issuer's clock may be ahead of ours. */
const CLOCK_SKEW_S = 30
/** Anybody can send a token with an unknown key, and must not make us flood the issuer. */
const RELOAD_GAP_MS = 1000

interface ExpectedClaims {
  readonly issuer: string
  readonly audience: string
  /** For tokens that have no `aud`. */
  readonly clientIds: readonly string[]
}

/** Throws if the signing keys cannot be fetched. */
export function byJwt(claim: string, jwksUrl: URL, expected: ExpectedClaims): Identify {
  const verify = verifierFor(jwksUrl, expected.issuer)
  return async (visit) => {
    const token = /^bearer\s+(\S+)$/i.exec(singleHeader(visit, 'authorization') ?? '')?.[1]
    if (!token) return unauthorized('A Bearer token is required.', CHALLENGE)
    try {
      const payload = await verify(token)
      const objection = objectionTo(payload, expected)
      if (objection) return unauthorized(`The token was refused: ${objection}.`, CHALLENGE)
      const tenant = payload[claim]
      // A number past 2^53 has been rounded, perhaps to another tenant's.
      if (typeof tenant === 'string' || Number.isSafeInteger(tenant)) return { tenant: String(tenant) }
      return unauthorized(`The token has no usable ${claim} claim.`, CHALLENGE)
    } catch (error) {
      if (!(error instanceof errors.JOSEError) || /GENERIC|JWKS_TIMEOUT|JWKS_INVALID/.test(error.code)) throw error
      return unauthorized(`The token was refused: ${messageOf(error)}.`, CHALLENGE)
    }
  }
}

/** Checks a token's signature and issuer. A token whose key may be new waits for a fresh copy of the keys. */
function verifierFor(jwksUrl: URL, issuer: string): (token: string) => Promise<JWTPayload> {
  const keys = createRemoteJWKSet(jwksUrl, { timeoutDuration: AUTH_TIMEOUT_MS, cooldownDuration: Infinity })
  const options = { issuer, clockTolerance: CLOCK_SKEW_S }
  let upcoming: Promise<void> | undefined
  let latest: Promise<unknown> = Promise.resolve()

  /** A fetch that is already out may have left before the key was published, so this joins only the next one. */
  const reload = (): Promise<void> => {
    upcoming ??= latest.then(() => {
      upcoming = undefined
      const reloading = keys.reload()
      latest = Promise.allSettled([reloading, sleep(RELOAD_GAP_MS)])
      return reloading
    })
    return upcoming
  }

  const verify = async (token: string): Promise<JWTPayload> => {
    try {
      return (await jwtVerify(token, keys, options)).payload
    } catch (error) {
      // A token with no `kid` fits both keys while one replaces the other.
      if (!(error instanceof errors.JWKSMultipleMatchingKeys)) throw error
      for await (const key of error) {
        try {
          return (await jwtVerify(token, key, options)).payload
        } catch (failure) {
          if (!(failure instanceof errors.JWSSignatureVerificationFailed)) throw failure
        }
      }
      throw new errors.JWSSignatureVerificationFailed()
    }
  }

  return (token) =>
    verify(token).catch(async (error) => {
      const mayBeNew =
        error instanceof errors.JWKSNoMatchingKey || error instanceof errors.JWSSignatureVerificationFailed
      if (!mayBeNew) throw error
      await reload()
      return verify(token)
    })
}

function objectionTo({ exp, aud, client_id: clientId }: JWTPayload, expected: ExpectedClaims): string | undefined {
  // The tolerance is for a token that has only just been made. One that has expired gets none.
  if (exp !== undefined && 1000 * exp <= Date.now()) return 'it has expired'
  if (aud !== undefined) return [aud].flat().includes(expected.audience) ? undefined : 'its "aud" is not this API'
  const isOurs = clientId === expected.audience || expected.clientIds.some((id) => id === clientId)
  return isOurs ? undefined : 'it has no "aud", and no "client_id" that this API takes'
}
