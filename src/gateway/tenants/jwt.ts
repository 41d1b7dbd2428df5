import { createRemoteJWKSet, errors, jwtVerify } from 'jose'
import { messageOf } from '../../core/events.js'
import { AUTH_TIMEOUT_MS, type Identify, singleHeader, unauthorized } from './identity.js'

const CHALLENGE = { 'www-authenticate': 'Bearer' }

/** Throws if the signing keys cannot be fetched. */
export function byJwt(claim: string, jwksUrl: URL, expected: { issuer: string; audience: string }): Identify {
  const keys = createRemoteJWKSet(jwksUrl, { timeoutDuration: AUTH_TIMEOUT_MS })
  return async (visit) => {
    const token = /^bearer\s+(\S+)$/i.exec(singleHeader(visit, 'authorization') ?? '')?.[1]
    if (!token) return unauthorized('A Bearer token is required.', CHALLENGE)
    try {
      const { payload } = await jwtVerify(token, keys, expected)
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
