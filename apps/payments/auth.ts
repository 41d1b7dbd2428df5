import { createPublicKey, hash, type KeyObject, randomUUID, verify } from 'node:crypto'
import type { FastifyRequest } from 'fastify'
import { ApiError } from './api-error.js'
import { hashOfSecretKey } from './credentials.js'
import type { Database } from './database.js'
import { isRecent, signedText, TOLERANCE_SECONDS } from './signatures.js'
import type { Tables } from './tables.js'

declare module 'fastify' {
  interface FastifyRequest {
    partnerId: string
  }
}

const refuse = (code: string, message: string): ApiError => new ApiError(401, code, message)

export function rawBodyOf(request: FastifyRequest): Buffer {
  return request.body instanceof Buffer ? request.body : Buffer.alloc(0)
}

/** Hooks that set `request.partnerId` or refuse. They run before the guard, so before any replay. */
export class Auth {
  private readonly parsedKeys = new Map<string, KeyObject>()

  constructor(private readonly db: Database<Tables>) {}

  readonly byBearer = async (request: FastifyRequest): Promise<void> => {
    const secretKey = /^bearer +(\S+)$/i.exec(request.headers.authorization ?? '')?.[1] ?? ''
    const partner = await available(
      this.db.query
        .selectFrom('partners')
        .select('id')
        .where('secret_key_hash', '=', hashOfSecretKey(secretKey))
        .executeTakeFirst(),
    )
    if (!partner) throw refuse('UNAUTHORIZED', 'Send your secret key as "Authorization: Bearer sk_test_…".')
    request.partnerId = partner.id
  }

  readonly bySignature = async (request: FastifyRequest): Promise<void> => {
    const [id = '', timestamp = '', nonce = '', signature = ''] = [
      'X-Partner-Id',
      'X-Timestamp',
      'X-Nonce',
      'X-Signature',
    ].map((name) => {
      const value = request.headers[name.toLowerCase()]?.toString()
      if (!value || value.length > 255)
        throw refuse('INVALID_SIGNATURE', `The ${name} header is required, with 1 to 255 characters.`)
      return value
    })
    if (!isRecent(timestamp))
      throw refuse('INVALID_SIGNATURE', 'X-Timestamp must be Unix seconds, within 5 minutes of now.')
    const partner = await available(
      this.db.query.selectFrom('partners').select('public_key').where('id', '=', id).executeTakeFirst(),
    )
    const text = signedText(request.method, request.url, timestamp, nonce, rawBodyOf(request))
    if (!partner || !verify('sha256', text, this.parsed(partner.public_key), Buffer.from(signature, 'base64'))) {
      throw refuse('INVALID_SIGNATURE', 'The signature is not this partner’s, for this request.')
    }
    if (request.method === 'POST') await this.bindNonce(id, nonce, request.headers['x-idempotency-key']?.toString())
    // A copy of a request that sets the webhook would be told its secret, so such a nonce matches no second use.
    if (request.method === 'PUT' || request.method === 'DELETE') await this.bindNonce(id, nonce, randomUUID())
    request.partnerId = id
  }

  async forgetOldNonces(): Promise<void> {
    await this.db.query.deleteFrom('nonces').where('expires_at', '<', Date.now()).execute()
  }

  /** The key is not signed, so a copy of a request could otherwise be paid again under a fresh key. */
  private async bindNonce(partner_id: string, nonce: string, key: string | undefined): Promise<void> {
    const key_hash = hash('sha256', key ?? '')
    // A timestamp may be early or late by the tolerance, and so may another machine's clock.
    const expires_at = Date.now() + 3 * TOLERANCE_SECONDS * 1000
    const bound = await available(
      this.db.transact((tx) =>
        tx
          .insertInto('nonces')
          .values({ partner_id, nonce, key_hash, expires_at })
          .onConflict((conflict) => conflict.columns(['partner_id', 'nonce']).doUpdateSet({ expires_at }))
          .returning('key_hash')
          .executeTakeFirstOrThrow(),
      ),
    )
    // With no key, the guard's own 400 says more.
    if (key !== undefined && bound.key_hash !== key_hash) {
      throw refuse(
        'NONCE_REUSED',
        'This nonce has been used for another request or idempotency key. Sign each attempt with a new nonce.',
      )
    }
  }

  private parsed(pem: string): KeyObject {
    const key = this.parsedKeys.get(pem) ?? createPublicKey(pem)
    this.parsedKeys.set(pem, key)
    return key
  }
}

/** The key has not been claimed yet, so the caller can be told that nothing happened. */
function available<T>(query: Promise<T>): Promise<T> {
  return query.catch((cause) => {
    throw Object.assign(
      new ApiError(
        503,
        'IDEMPOTENCY_STORE_UNAVAILABLE',
        'The database is unavailable, so this attempt had no effect. Retry with the same key.',
      ),
      { cause },
    )
  })
}
