import { hash } from 'node:crypto'
import { decodeJwt } from 'jose'
import { type Identify, singleHeader, unauthorized } from './identity.js'

export function byApiKey(header: string): Identify {
  return (visit) => {
    const value = singleHeader(visit, header) ?? ''
    const [, scheme = '', rest = ''] = /^(?:(bearer|basic|token)(?:\s+|$))?(.*)$/is.exec(value) ?? []
    // Stripe takes one key as a Bearer token or as a Basic user, and both must be one tenant.
    const credential =
      scheme.toLowerCase() === 'basic' ? Buffer.from(rest, 'base64').toString('latin1').replace(/:$/, '') : rest
    if (!credential) return unauthorized(`The ${header} header is required, once, with your API key.`)
    if (expires(credential)) {
      return unauthorized(
        'This token expires, and a retry with its successor would get no replay. The gateway needs --tenant jwt or whoami for it.',
      )
    }
    return { tenant: `key-${hash('sha256', credential, 'base64url').slice(0, 22)}` }
  }
}

function expires(credential: string): boolean {
  const token = credential.split(' ').at(-1) ?? ''
  try {
    return token.includes('.') && decodeJwt(token).exp !== undefined
  } catch {
    return false
  }
}
