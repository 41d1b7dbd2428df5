import { randomBytes } from 'node:crypto'
import type { FastifyInstance } from 'fastify'
import { z } from 'zod'
import { ApiError } from '../api-error.js'
import { type Auth, rawBodyOf } from '../auth.js'
import { parseBody } from '../bodies.js'
import type { Database } from '../database.js'
import { describeRoute, namedBody } from '../openapi.js'
import type { Tables } from '../tables.js'
import type { AddressRule } from './address.js'

const PATH = '/v1/co/webhook'
const URL_RULE = 'must be an http:// or https:// URL of up to 2,000 characters, with no user name or password'

const webhookBody = z.strictObject(
  {
    url: z
      .url({ protocol: /^https?$/, error: URL_RULE, abort: true })
      .max(2000, URL_RULE)
      .refine((text) => !new URL(text).username && !new URL(text).password, URL_RULE),
  },
  'must be a JSON object',
)

/** The routes by which a partner says where its events go. */
export function addWebhookRoutes(app: FastifyInstance, auth: Auth, db: Database<Tables>, rule: AddressRule): void {
  const setting = {
    ...describeRoute(
      'Webhook',
      { operationId: 'setWebhook', summary: 'Set the address, and get the secret' },
      'WebhookResponse',
    ),
    description:
      'Events are signed by the Standard Webhooks convention, in `webhook-id`, `webhook-timestamp` and `webhook-signature`. The secret stays the same until you remove the webhook.',
    body: namedBody(app, 'WebhookRequest', webhookBody),
  }
  app.put(PATH, { preHandler: auth.bySignature, schema: setting }, async (request, reply) => {
    const url = new URL(parseBody(webhookBody, rawBodyOf(request)).url)
    if (!(await rule.allows(url)))
      throw new ApiError(400, 'INVALID_REQUEST', 'url must lead to a public address', 'url')
    // An existing secret is kept, so that a retry of this request cannot undo the answer to the first.
    const data = await db.transact((tx) =>
      tx
        .insertInto('webhooks')
        .values({ partner_id: request.partnerId, url: url.href, secret: `whsec_${randomBytes(32).toString('base64')}` })
        .onConflict((conflict) => conflict.column('partner_id').doUpdateSet({ url: url.href }))
        .returning(['url', 'secret'])
        .executeTakeFirstOrThrow(),
    )
    return reply.header('cache-control', 'no-store').send({ data })
  })

  const removing = describeRoute('Webhook', {
    operationId: 'removeWebhook',
    summary: 'Stop events, and forget the secret',
  })
  app.delete(PATH, { preHandler: auth.bySignature, schema: removing }, async (request, reply) => {
    await db.transact((tx) => tx.deleteFrom('webhooks').where('partner_id', '=', request.partnerId).execute())
    return reply.code(204).send()
  })
}
