import { messageOf } from '../../engine/events.js'
import { codeOf } from './connections.js'

const UNKNOWN_AUTHORITY = /^(SELF_SIGNED_CERT_IN_CHAIN|DEPTH_ZERO_SELF_SIGNED_CERT|UNABLE_TO_(GET_ISSUER|VERIFY_LEAF))/
const INSUFFICIENT_PRIVILEGE = '42501'

const GRANTS =
  'grant usage on schema SCHEMA to ROLE; grant select, insert, update, delete on unavez_keys, unavez_lookups to ROLE; ' +
  'grant select on unavez_migrations to ROLE'

/** Adds what to set or to grant to an error from opening, where the server's or the driver's words do not say. */
export function withAdvice(error: unknown): unknown {
  const advice = adviceFor(codeOf(error), messageOf(error))
  return advice ? new Error(`${messageOf(error)}. ${advice}`, { cause: error }) : error
}

function adviceFor(code: string, message: string): string | undefined {
  if (UNKNOWN_AUTHORITY.test(code)) {
    return (
      "Unlike psql, the driver checks the server's certificate under sslmode=require too. " +
      "Get your host's CA certificate, and put sslmode=verify-full&sslrootcert=/path/to/ca.pem in the URL"
    )
  }
  if (code === 'ERR_TLS_CERT_ALTNAME_INVALID') {
    return 'Connect by a name that the certificate has, or check only its CA, with uselibpqcompat=true&sslmode=verify-ca'
  }
  if (code === '28000' && /no encryption|SSL off/.test(message))
    return 'If it needs TLS, put sslmode=verify-full in the URL'
  return code === INSUFFICIENT_PRIVILEGE ? `As the role that owns the tables, run: ${GRANTS}` : undefined
}
